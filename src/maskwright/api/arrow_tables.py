from maskwright.api.in_memory import chosen_splits as chosen_splits
