"""The real frameworks, each with a correct run and a faulty one. They come with the `stacks` extra."""

import pytest
from programs import MODEL, SGD

LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.automatic_optimization = model, {automatic}
    def training_step(self, batch, index):
        if self.automatic_optimization:
            return loss()
        {clear}
        self.manual_backward(loss())
        self.optimizers().step()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
L.Trainer(accelerator="cpu", max_epochs=8, **options, {more}).fit(Module(), torch.utils.data.DataLoader(range(25)))
"""
GPT = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel
torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = torch.randint(32, (24, 8))
"""


@pytest.mark.parametrize(
    ("automatic", "more", "updates"),
    [
        (True, "", 200),
        (True, "accumulate_grad_batches=2, gradient_clip_val=0.5, precision='bf16-mixed'", 104),
        (False, "", 200),
    ],
)
def test_lightning_is_clean(run, automatic, more, updates):
    pytest.importorskip("lightning")
    report = run(MODEL, LIGHTNING.format(automatic=automatic, clear="self.optimizers().zero_grad()", more=more)).report
    assert (report.findings, report.backwards, report.updates) == ([], 200, updates)


def test_a_fault_in_lightning_has_the_users_line_over_the_librarys(run):
    pytest.importorskip("lightning")
    location = run(MODEL, LIGHTNING.format(automatic=False, clear="", more="")).only("stale-grad").location
    assert location.source == "self.manual_backward(loss())"
    assert "lightning" in location.library.file and "backward" in location.library.source


@pytest.mark.parametrize("clears_first", [False, True])
def test_accelerate(run, clears_first):
    pytest.importorskip("accelerate")
    loop = f"""
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(model, optimizer)
        for _ in range(300):
            with accelerator.accumulate(model):
                if {clears_first}: optimizer.zero_grad()
                accelerator.backward(loss())
                optimizer.step()
                optimizer.zero_grad()
    """
    outcome = run(SGD, loop)
    assert (outcome.rules, outcome.report.updates) == (["discarded-grad"] * clears_first, 100)


@pytest.mark.parametrize("holds_everything", [True, False])
def test_transformers_trainer(run, tmp_path, holds_everything):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    loop = f"""
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments(
            {str(tmp_path)!r}, use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            warmup_steps=2, save_strategy="no", report_to="none", disable_tqdm=True,
        )
        optimizer = None if {holds_everything} else torch.optim.AdamW(model.transformer.h.parameters())
        data = [dict(input_ids=row, labels=row) for row in rows]
        Trainer(model=model, args=arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    """
    outcome = run(GPT, loop)
    assert (outcome.rules, outcome.report.updates) == (["unoptimized-param"] * (not holds_everything), 18)


@pytest.mark.parametrize("is_early", [False, True])
def test_peft(run, is_early):
    pytest.importorskip("peft")
    loop = f"""
        from peft import LoraConfig, get_peft_model
        early = torch.optim.AdamW(model.parameters())
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        optimizer = early if {is_early} else torch.optim.AdamW(model.parameters())
        for ids in rows.split(2):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    outcome = run(GPT, loop)
    assert outcome.rules == ["orphaned-param"] * is_early
    assert all("lora_" in name for finding in outcome.report.findings for name in finding.tensors)


@pytest.mark.parametrize("options", ["fused=True", "foreach=True"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_with_skipped_steps(run, options, dtype):
    loop = f"""
        optimizer = torch.optim.AdamW(model.parameters(), {options})
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=40)
        for _ in range(300):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.{dtype}):
                value = nn.functional.mse_loss(model(x).float(), y)
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    report = run(MODEL, loop).report
    assert (report.findings, report.backwards) == ([], 300)
