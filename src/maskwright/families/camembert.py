"""CamemBERT (Martin et al., 2020): RoBERTa, trained on French."""

from dataclasses import replace

from maskwright.families import roberta

FAMILY = replace(roberta.FAMILY, class_prefix="Camembert")
