# SentiBERT as published. Add --set objective.lexicon=SentiWordNet_3.0.0.txt for its masking of opinion words.
recipe: sentibert
from: google-bert/bert-base-uncased
epochs: 3
batch_size: 32
lr: 2.0e-5
seed: 42
