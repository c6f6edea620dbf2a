# RoBERTa-base as published.
recipe: roberta
size: base
vocab_size: 50265
steps: 500000
seq_len: 512
batch_size: 8192
lr: 6.0e-4
warmup: 24000
optimizer: {clip: 0}
objective: {repeat_weight: 0}
fast: {neighbour_init: false, cooccurrence_init: false, sampled_softmax: false}
