"""Real architectures at a tiny size, with dropout, and a Trainer run that records what it did."""

from dataclasses import dataclass, field

import torch
import transformers
from host_transformers import create_quiet_trainer

from epochend.callbacks import TransformersCallback

VOCABULARY_SIZE = 32
transformers.logging.disable_progress_bar()


def create_gpt():
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": VOCABULARY_SIZE}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def create_lora_gpt():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.2, fan_in_fan_out=True)
    return peft.get_peft_model(create_gpt(), config)


def create_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=VOCABULARY_SIZE, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def create_samples(count):
    tokens = torch.randint(2, VOCABULARY_SIZE, (count, 6), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def collate_with_masking(samples, generator=None):
    """Masks tokens at random, as a collator for masked language modeling does."""
    batch = transformers.default_data_collator(samples)
    is_masked = torch.rand(batch["input_ids"].shape, generator=generator) < 0.3
    batch["input_ids"] = batch["input_ids"].masked_fill(is_masked, 1)
    return batch


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@dataclass
class Trace(transformers.TrainerCallback):
    """The rate and the inputs of each update of one process, by step."""

    trainer: object = None
    rates: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates[state.global_step] = optimizer.param_groups[0]["lr"]

    def record_inputs(self, original, model, inputs, *args):
        self.inputs.setdefault(self.trainer.state.global_step, []).append(inputs["input_ids"].tolist())
        return original(model, inputs, *args)

    @property
    def weights(self):
        return self.trainer.model.state_dict()

    def assert_continues(self, whole, first_step):
        """Assert that this run is the part of the run `whole` from `first_step` on."""
        assert self.rates == {step: rate for step, rate in whole.rates.items() if step >= first_step}
        assert self.inputs == {step: inputs for step, inputs in whole.inputs.items() if step >= first_step}
        torch.testing.assert_close(self.weights, whole.weights, rtol=0, atol=0)


def train_model(callbacks, arguments=None, *, model=create_gpt, resume=None, adapter=None, **options):
    """Train for 2 epochs of 3 steps, whose last has one batch of two. `callbacks=None` omits the adapter."""
    defaults = {
        "learning_rate": 0.01,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "epoch",
    }
    trace = Trace()
    adapters = [] if callbacks is None else [TransformersCallback(callbacks, **(adapter or {}))]
    options = {"train_dataset": create_samples(10), "eval_dataset": create_samples(2), **options}
    options["callbacks"] = [*adapters, trace, *options.pop("trainer_callbacks", ())]
    trace.trainer = trainer = create_quiet_trainer(model(), defaults | (arguments or {}), **options)
    training_step = trainer.training_step
    trainer.training_step = lambda *args: trace.record_inputs(training_step, *args)
    trainer.train(resume_from_checkpoint=resume)
    return trace


def save_language_model(directory):
    """Save an untrained GPT-2 and a tokenizer of bytes, for `from_pretrained(directory)`."""
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(directory)
    sizes = {"n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 1, "vocab_size": 259}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
