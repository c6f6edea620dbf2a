# ALBERT-base with the original trainer's defaults.
recipe: albert
size: base
vocab_size: 30000
lowercase: true
steps: 125000
seq_len: 512
batch_size: 4096
lr: 0.00176
warmup: 3125
optimizer: {beta2: 0.999}
objective: {repeat_weight: 0}
fast: {neighbour_init: false, cooccurrence_init: false, sampled_softmax: false}
