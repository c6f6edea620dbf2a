# ELECTRA (Clark et al., 2020): replaced-token detection, with a shallow generator that is trained by masked LM.
tokenizer: wordpiece
model: {family: electra, segments: 2}
objective: {names: [mlm, rtd], mask_keep_random: [0.85, 0.15, 0], repeat_weight: 0.3}
optimizer: {name: adamw, base_lr: 2.0e-3}
schedule: {shape: polynomial}
fast: {matching_init: true, topic_init: true, subword_init: true}
sizes: bert
