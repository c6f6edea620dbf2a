from maskwright.config.architecture import model_settings as model_settings
