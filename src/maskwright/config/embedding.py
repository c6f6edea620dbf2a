"""The `embedding` settings: how a text becomes one vector, and how such vectors are trained."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from maskwright.config.fields import Count, Positive, SettingsGroup, Use, chosen, listed

Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
# The names that sentence-transformers looks for, in its order.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def _ascending(values: list[int]) -> list[int]:
    if len(values) != 2 or values[0] > values[1]:
        raise ValueError("it should be the least and the most, such as 10,30")
    return values


Range = Annotated[list[Count], BeforeValidator(listed), AfterValidator(_ascending)]
_FOR_CROPS = Use(when=chosen("objective.names", "contrastive"))


class Embedding(SettingsGroup):
    pooling: Literal["mean", "cls", "max"] | None = None
    """How the states become one vector. An embedding model gets `mean`, unless its starting model has another."""
    normalize: bool = True
    """Scale vectors to length 1."""
    similarity: Similarity = "cosine"
    """How vectors are compared in search. Training always uses the cosine."""
    truncate_dim: Count | None = None
    """Keep only so many of a vector's first numbers, as a Matryoshka model allows. Training uses them all."""
    prompts: list[Annotated[list[str], Field(min_length=2, max_length=2)]] = []
    """Pairs of a name and a text to put before each input. Those named `query` and `document` are trained with."""
    default_prompt: str | None = None
    """The name of the prompt for inputs that are neither."""
    pool_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""
    lowercase: bool = False
    """Lower-case each input, whatever the tokenizer does."""
    temperature: Positive = 0.05
    """Similarities are divided by this in the loss."""
    query_tokens: Annotated[Range, _FOR_CROPS] = [10, 30]
    """`embed` recipe: the least and most tokens in a document's first crop."""
    passage_tokens: Annotated[Range, _FOR_CROPS] = [50, 100]
    """`embed` recipe: the same for its second."""

    @property
    def prompts_by_name(self) -> dict[str, str]:
        return {pair[0]: pair[1] for pair in self.prompts}

    def prompt(self, name: str | None) -> str:
        """Return the prompt for a role or of a name; without either, the default one."""
        prompts = self.prompts_by_name
        names = _PROMPT_NAMES.get(name, (name,)) if name else (self.default_prompt,)
        return next((prompts[each] for each in names if each and prompts.get(each)), "")
