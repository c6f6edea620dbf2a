"""Every setting, typed and described. None means "choose for me"; a run stores what was chosen."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from maskwright import units
from maskwright.config.architecture import Architecture, ModelConfig
from maskwright.config.embedding import Embedding
from maskwright.config.fields import (
    Count,
    Dropout,
    Duration,
    Length,
    Positive,
    SettingsGroup,
    Share,
    Whole,
    interval,
    listed,
    one_character,
    sums_to_one,
)

# Settings outside these two groups are the run's identity, and cannot change on resume.
BUDGET = ("steps", "tokens", "epochs", "time")
EXECUTION = (
    "device", "precision", "processes", "threads", "micro_batch", "activation_checkpointing", "save_every",
    "keep_checkpoints", "eval_every", "stall_timeout", "max_rollbacks", "patience", "keep_best", "workers",
    "fast.compile", "fast.variable_length", "fast.fused_optimizer", "fast.sparse_output", "fast.sparse_last_block",
    "fast.cuda_graph", "tracker", "shard",
)  # fmt: skip
# Settings that a stored run may predate, and that recipes or plans set. The schema's defaults are what it did.
ADDED_LATER = (
    "objective.repeat_weight", "fast.matching_init", "fit_head", "calibrate", "sampling", "target_mean", "target_std",
    "freeze_words", "model.separate_documents",
)  # fmt: skip
ObjectiveName = Literal["mlm", "nsp", "sop", "clm", "tlm", "phrases", "rtd", "contrastive"]
# Each names a module in tasks/finetune. When the task is inferred from a file, later ones are asked first.
TaskName = Literal["classify", "regress", "tag", "answer", "phrases", "multilabel", "embed"]


class ObjectiveSettings(SettingsGroup):
    names: Annotated[list[ObjectiveName], BeforeValidator(listed), Field(min_length=1)] = ["mlm"]
    """Masked, causal and translation LM (`mlm`, `clm`, `tlm`); next sentence and sentence order (`nsp`, `sop`);
    phrase sentiment (`phrases`); replaced-token detection (`rtd`); matching two crops (`contrastive`)."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Share of each sequence that is predicted."""
    max_predictions: Count | None = None
    """A cap on predictions per sequence."""
    mask_keep_random: Annotated[list[Share], BeforeValidator(listed), AfterValidator(sums_to_one)] = [0.8, 0.1, 0.1]
    """Shares of the predicted tokens that are masked, kept and replaced at random."""
    whole_words: bool = False
    """Mask all of a word's tokens together."""
    max_ngram: Count = 1
    """Mask spans of up to this many words, n with a probability proportional to 1/n."""
    rare_word_power: Annotated[float, Field(ge=0)] = 0.0
    """Choose tokens in proportion to count to the minus this power (XLM's `sample_alpha`)."""
    short_rate: Share = 0.0
    """Share of sentence pairs that aim at a random, shorter length."""
    language_power: Share = 1.0
    """Draw languages in proportion to their size to this power; 0 draws them equally."""
    repeat_weight: Annotated[float, Field(ge=0)] = 0.0
    """Weight of repeat detection, an auxiliary loss: does each token occur again? Needs two layers."""
    rtd_weight: Positive = 50.0
    """Weight of replaced-token detection, beside 1 for its generator's masked LM."""
    lexicon: str | None = None
    """Opinion words to mask more often: SentiWordNet's file, or one word a line."""
    lexicon_boost: Positive = 4 / 3
    """How much more often."""


class OptimizerSettings(SettingsGroup):
    name: Literal["muon", "adamw", "lamb"] = "adamw"
    """`muon` trains the blocks' matrices with Muon and the rest with AdamW."""
    base_lr: Positive = 2e-3
    """Without `lr`: the peak learning rate at width 128, scaled down for wider models."""
    muon_lr_ratio: Positive = 1.25
    """Muon's learning rate as a multiple of `lr`."""
    momentum: Dropout = 0.9
    """Muon's momentum."""
    beta1: Dropout = 0.9
    """Decay of Adam's first moment."""
    beta2: Dropout = 0.98
    """Decay of Adam's second moment."""
    eps: Positive = 1e-6
    """Adam's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled; never applied to biases and norms."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """Largest global gradient norm; 0 switches clipping off."""


class ScheduleSettings(SettingsGroup):
    shape: Literal["wsd", "polynomial", "inverse-sqrt", "constant"] = "polynomial"
    """What follows the warm-up; `wsd` holds the learning rate, then decays it linearly."""
    warmup_share: Share = 0.06
    """Without `warmup`: its share of the planned steps."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """`wsd`: share of the budget spent decaying."""
    power: Positive = 1.0
    """`polynomial`: the exponent."""


class Fast(SettingsGroup):
    unpadded: bool = True
    """Pack sequences with running text, rather than with one padded document each. Sentence pairs are padded."""
    sparse_output: bool = True
    """Run the output layer only at predicted positions. Exact."""
    sparse_last_block: bool = True
    """Run the last block's queries and feed-forward only there. Exact."""
    neighbour_init: bool = True
    """Start each attention head looking at a neighbouring token."""
    matching_init: bool = False
    """With `neighbour_init`: start one head looking for equal tokens, and `[CLS]` reading whole segments."""
    cooccurrence_init: bool = True
    """Start embeddings from the corpus's co-occurrence counts, and the output bias from word frequencies."""
    sampled_softmax: bool | None = None
    """Score a sample of the vocabulary until the last 7% of training; by default where that pays."""
    fused_optimizer: bool = True
    """Use torch's fused AdamW where the device has it."""
    compile: bool | None = None
    """Use `torch.compile`; by default on CUDA when the budget repays it."""
    variable_length: bool | None = None
    """When compiled, skip attention between documents and beyond local windows; by default on CUDA from 512 tokens."""
    cuda_graph: bool = False
    """Replay each update as one CUDA graph, so that a small model does not wait for the host. For one GPU."""


class Phase(SettingsGroup):
    share: Positive = 1.0
    """This phase's part of the budget, relative to the other phases'."""
    seq_len: Length | None = None
    """By default the run's."""
    batch_size: Count | None = None
    """By default as many tokens per step as the run's."""
    lr: Positive | None = None
    """By default the run's."""
    warmup: Whole | None = None
    """By default the run's."""


class Budget(NamedTuple):
    """How long to train, in one of `BUDGET`'s units. Time is in seconds."""

    unit: str
    amount: float


class ResolvedPhase(NamedTuple):
    seq_len: int
    batch_size: int
    lr: float
    warmup: int | None


class ReadingSettings(SettingsGroup):
    """How files become a corpus."""

    tokenizer: str | None = None
    """`wordpiece`, `bpe` or `unigram` to train one; or a file, a folder or a Hub model."""
    vocab_size: Count | None = None
    """Vocabulary size of a trained tokenizer; by default from the amount of text."""
    lowercase: bool | None = None
    """Lower-case the text. By default only for a vocabulary file that has no capitals."""
    text_column: str | None = None
    """The column or JSON field that holds the text."""
    documents: Literal["auto", "blank-line", "line", "file"] = "auto"
    """What ends a document in plain text."""
    sentences: Literal["auto", "line", "split"] = "auto"
    """Whether each line is a sentence, or is split into sentences."""
    encoding: str | None = None
    """For files that are not UTF-8 and have no byte-order mark. It overrides what a web page declares."""
    file_format: str | None = None
    """Overrides what each file's name and first bytes suggest."""
    delimiter: Annotated[str, AfterValidator(one_character)] | None = None
    """What separates a table's cells: one character, or `tab`, `comma`, `semicolon` or `pipe`. `space` separates
    only each line's first word."""
    header: bool | None = None
    """Whether a table's first row names its columns."""
    skip_rows: Whole | None = None
    """Lines above a table, such as a title."""
    quotes: bool | None = None
    """Whether quote marks enclose a table's cells, or are part of the text."""
    language: str | None = None
    """Language code of sources that name none."""
    dedup: bool = False
    """Leave out documents that repeat an earlier one or a validation document, exactly or nearly."""
    add_words: str | None = None
    """Words to add to the tokenizer: a file with one a line, or a number of those that save most tokens."""
    max_unknown: Share = 0.2
    """Refuse a tokenizer that makes a larger share of the tokens unknown."""
    workers: Count | None = None
    """Tokenizing processes; by default one per core."""


class FinetuneSettings(SettingsGroup):
    """Fine-tuning: how examples are found in files, and how the head is made."""

    task: TaskName | None = None
    """By default inferred from the training file."""
    pair_column: str | None = None
    """The column with each pair's second text."""
    label_column: str | None = None
    """The column to predict."""
    negative_columns: Annotated[list[str], BeforeValidator(listed)] = []
    """`embed`: the columns with texts that do not match the first."""
    label_separator: str | None = None
    """`multilabel`: what separates the labels in a cell that is no list."""
    valid_language: str | None = None
    """XLM: language of the validation file, if it is not `language`."""
    classes: Literal[2, 3, 5] = 5
    """`phrases`: sentiment classes to train on."""
    random_weights: bool = False
    """Take only the model's shape and tokenizer, to see what its pretraining is worth."""
    stride: Count = 128
    """`answer`: tokens between the starts of a long passage's windows."""
    fit_head: bool = False
    """Fit the head on the frozen encoder before training. A new run does."""
    freeze_words: bool = False
    """Leave the word embeddings as they are. A new run does, unless its encoder is small or random."""
    calibrate: bool = False
    """Scale the exported logits so that probabilities are true on the validation set. A new run does."""
    target_mean: float = 0.0
    """`regress`: what is taken from each label in training. A new run takes their mean."""
    target_std: Positive = 1.0
    """`regress`: what each label is then divided by. A new run takes their standard deviation."""
    sampling: Literal[1, 2] = 1
    """Version of the rules that hold examples out and order them. A new run has the latest."""


class Settings(ReadingSettings, FinetuneSettings):
    format: Literal[1] = 1
    """Version of this file format."""
    text: list[str] = []
    """The training files, or a prepared corpus."""
    valid: str | None = None
    """Validation text or examples; by default a share of the training ones."""
    recipe: str | None = None
    """`modern` unless `from` names another architecture."""
    size: str | None = None
    """By default from the corpus, the budget and the hardware."""
    from_: str | None = Field(default=None, alias="from")
    """A run, a Transformers folder or a Hub model to continue from."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the weights, the order of sequences, the masks and dropout."""
    seq_len: Length = 128
    """Tokens in a sequence."""
    batch_size: Count | None = None
    """Sequences per step, over all devices."""
    lr: Positive | None = None
    """Peak learning rate."""
    warmup: Whole | None = None
    """Steps of linear warm-up."""
    model: Architecture = Field(default_factory=Architecture)
    objective: ObjectiveSettings = Field(default_factory=ObjectiveSettings)
    embedding: Embedding = Field(default_factory=Embedding)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    fast: Fast = Field(default_factory=Fast)
    phases: list[Phase] = []
    """Stretches of training, in order, each with its own warm-up and decay."""

    steps: Count | None = None
    """Budget in steps."""
    tokens: Count | None = None
    """Budget in tokens."""
    epochs: Positive | None = None
    """Budget in epochs."""
    time: Duration | None = None
    """Budget in wall-clock time."""

    device: Literal["auto", "cpu", "cuda", "xpu", "mps", "xla"] = "auto"
    """`cuda` also means ROCm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on accelerators, scaled fp16 on older GPUs; on a CPU fp32, or with `time` bf16 if it is faster."""
    processes: Count | None = None
    """Processes on this machine; by default one per accelerator."""
    threads: Count | None = None
    """CPU threads per process."""
    micro_batch: Count | None = None
    """Sequences per forward pass; by default as many as fit."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory; by default only if one sequence would not fit."""
    shard: bool | None = None
    """Divide the weights and the optimizer's state over the ranks (FSDP2); by default if a replica would not fit."""
    save_every: Annotated[int | str, BeforeValidator(interval)] = "5m"
    """A duration, or a number of steps."""
    keep_checkpoints: Count = 2
    """Newest checkpoints kept, beside the last healthy one and the one before the decay."""
    eval_every: Count | None = None
    """Steps between validations; by default often at first, then 20 times a run."""
    stall_timeout: Duration = "10m"
    """Fail after this long without progress, or without a rank."""
    max_rollbacks: Whole = 3
    """Recoveries from divergence before giving up."""
    patience: Count | None = None
    """Stop after this many validations without a new best."""
    keep_best: bool = False
    """Export the best checkpoint on validation, rather than the last. A new run from another model does."""
    tracker: Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(listed)] = []
    """Experiment trackers that get the run's settings, losses and scores."""

    @property
    def longest_row(self) -> int:
        return max(phase.seq_len or self.seq_len for phase in self.phases or [Phase()])

    @property
    def trained_depth(self) -> int:
        """The blocks that a training step runs, a generator's included."""
        return self.model.depth + (self.model.generator_depth if "rtd" in self.objective.names else 0)

    @property
    def embeds(self) -> bool:
        """Whether the run trains an embedding model."""
        return self.task == "embed" or "contrastive" in self.objective.names

    @property
    def has_budget(self) -> bool:
        return any(getattr(self, unit) for unit in BUDGET)

    @property
    def budget(self) -> Budget:
        if self.time:
            return Budget("time", units.parse_duration(self.time))
        unit = next(unit for unit in BUDGET if getattr(self, unit))
        return Budget(unit, getattr(self, unit))

    def phase_list(self) -> list[ResolvedPhase]:
        """Return the phases, with the run's values filled in."""
        assert self.batch_size and self.lr
        phases = []
        for phase in self.phases or [Phase()]:
            seq_len = phase.seq_len or self.seq_len
            batch_size = phase.batch_size or max(1, self.batch_size * self.seq_len // seq_len)
            warmup = self.warmup if phase.warmup is None else phase.warmup
            phases.append(ResolvedPhase(seq_len, batch_size, phase.lr or self.lr, warmup))
        return phases


class ResolvedSettings(Settings):
    """A run's settings once the planner has chosen everything that training needs."""

    batch_size: Count
    lr: Positive
    model: ModelConfig
