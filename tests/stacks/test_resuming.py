"""A checkpoint and a resume in each framework, which restore everything and so are silent."""

import pytest
from programs import MODEL


def test_lightning(run, tmp_path):
    pytest.importorskip("lightning")
    program = f"""
        import lightning as L
        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
            def training_step(self, batch, index):
                return nn.functional.mse_loss(self.net(x), y)
            def validation_step(self, batch, index):
                self.log("error", nn.functional.mse_loss(self.net(x), y), batch_size=16)
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
                schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48)
                return [optimizer], [dict(scheduler=schedule, interval="step")]
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        data, path = torch.utils.data.DataLoader(range(24)), {str(tmp_path / "last.ckpt")!r}
        first = L.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, **options)
        first.fit(Module(), data, data)
        first.save_checkpoint(path)
        second = L.Trainer(accelerator="cpu", max_epochs=4, accumulate_grad_batches=2, **options)
        second.fit(Module(), data, data, ckpt_path=path)
    """
    report = run(MODEL, program).report
    assert (report.findings, report.updates) == ([], 48)


def test_transformers(run, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    program = f"""
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        data = [dict(input_ids=row, labels=row) for row in torch.randint(32, (32, 8))]
        arguments = TrainingArguments(
            {str(tmp_path)!r}, use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            warmup_steps=2, save_steps=12, eval_strategy="steps", eval_steps=10, report_to="none", disable_tqdm=True,
        )
        for checkpoint in (None, {str(tmp_path / "checkpoint-12")!r}):
            trainer = Trainer(model=GPT2LMHeadModel(config), args=arguments, train_dataset=data, eval_dataset=data[:2])
            trainer.train(resume_from_checkpoint=checkpoint)
    """
    report = run(program).report
    assert (report.findings, report.updates) == ([], 36)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_accelerate_saves_only_the_scheduler_that_it_was_given(run, tmp_path, is_prepared):
    pytest.importorskip("accelerate")
    program = f"""
        from accelerate import Accelerator
        for resumes in (False, True):
            accelerator = Accelerator(cpu=True)
            model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 60)
            if {is_prepared}:
                model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
            else:
                model, optimizer = accelerator.prepare(model, optimizer)
            if resumes:
                accelerator.load_state({str(tmp_path / "state")!r})
            for _ in range(30):
                accelerator.backward(loss())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            accelerator.save_state({str(tmp_path / "state")!r})
    """
    report = run(MODEL, program).report
    assert ([finding.rule for finding in report.findings], report.updates) == (
        ["partial-resume"] * (not is_prepared),
        60,
    )
