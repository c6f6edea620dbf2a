"""Tiny random models that Transformers itself has saved, in place of published ones."""

import torch
import transformers

from maskwright.data.corpus.store import open_corpus

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
CONFIGS = {
    "bert": SHAPE,
    "xlm-roberta": SHAPE | {"type_vocab_size": 1},
    "camembert": SHAPE | {"type_vocab_size": 1},
    "electra": SHAPE | {"embedding_size": 16},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
    # As mmBERT's and Ettin's configurations have it.
    "modernbert": SHAPE | {"position_embedding_type": "sans_pos", "local_attention": 16},
    "mpnet": SHAPE,
    "deberta-v2": SHAPE | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "type_vocab_size": 0},
}


def save(folder, kind, corpus, auto_class=transformers.AutoModelForMaskedLM, **changes):
    vocabulary = open_corpus(corpus).vocabulary
    ids = {f"{role}_token_id": vocabulary.ids[role] for role in ("pad", "cls", "sep")}
    ids |= {"bos_token_id": vocabulary.ids["cls"], "eos_token_id": vocabulary.ids["sep"]}
    values = {"vocab_size": vocabulary.size, "max_position_embeddings": 64, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **values | CONFIGS[kind] | ids | changes)
    auto_class.from_config(config).save_pretrained(folder)
    tokens = {f"{role}_token": vocabulary.token(role) for role in vocabulary.ids}
    transformers.TokenizersBackend(tokenizer_object=vocabulary.tokenizer, **tokens).save_pretrained(folder)
    return folder
