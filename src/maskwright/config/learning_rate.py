from maskwright.config.schema import lr_for_width

for_width = lr_for_width
