"""XLM-R (Conneau et al., 2020): RoBERTa, trained on a hundred languages."""

from dataclasses import replace

from maskwright.families import roberta

FAMILY = replace(roberta.FAMILY, class_prefix="XLMRoberta")
