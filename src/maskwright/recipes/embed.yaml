# Contriever (Izacard et al., 2022): two crops of one document are a pair, and the batch's other crops are negatives.
batch_size: 64
seq_len: 256
objective: {names: [contrastive]}
embedding: {temperature: 0.1}
# Search rests on rare words, each of which is in few batches, so their embeddings need far larger steps than the layers.
optimizer: {name: adamw, base_lr: 8.0e-4, word_lr_ratio: 100}
schedule: {shape: polynomial}
sizes: bert
