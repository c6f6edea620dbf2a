# XLM's English model on eight GPUs, with the warm-up that its authors came to recommend.
recipe: xlm
vocab_size: 30000
lowercase: true
steps: 1000000
seq_len: 256
batch_size: 256
lr: 1.0e-4
warmup: 30000
patience: 26
keep_best: true
model: {layers: 12, width: 2048, heads: 16, dropout: 0.1, attention_dropout: 0.1}
fast: {neighbour_init: false, cooccurrence_init: false, sampled_softmax: false}
