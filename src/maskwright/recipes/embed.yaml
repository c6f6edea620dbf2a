# Contriever (Izacard et al., 2022): two crops of one document are a pair, and the batch's other crops are negatives.
batch_size: 64
seq_len: 256
objective: {names: [contrastive]}
embedding: {temperature: 0.1}
optimizer: {name: adamw, base_lr: 2.0e-3}
schedule: {shape: polynomial}
sizes: bert
