# BERT-base as published: 90% of the steps at length 128, then 10% at 512.
recipe: bert
size: base
vocab_size: 30522
lowercase: true
steps: 1000000
batch_size: 256
lr: 1.0e-4
warmup: 10000
optimizer: {beta2: 0.999}
phases: [{share: 9, seq_len: 128}, {share: 1, seq_len: 512, batch_size: 256}]
objective: {repeat_weight: 0}
fast: {neighbour_init: false, cooccurrence_init: false, sampled_softmax: false}
