# NVIDIA's two-phase BERT-large with LAMB, as its script runs on eight GPUs.
recipe: bert
size: large
vocab_size: 30522
lowercase: true
steps: 9174
optimizer: {name: lamb, beta2: 0.999}
schedule: {power: 0.5}
phases:
  - {share: 7506, seq_len: 128, batch_size: 61440, lr: 6.0e-3, warmup: 2133}
  - {share: 1668, seq_len: 512, batch_size: 30720, lr: 4.0e-3, warmup: 213}
objective: {repeat_weight: 0}
fast: {neighbour_init: false, cooccurrence_init: false, sampled_softmax: false}
