"""Checkpoints of real libraries, which are saved, rotated and loaded again inside one dry run."""

import pytest
from dry import prepare, same_as_plain, snapshot
from samples import command

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "project"


def test_torch_and_numpy(folder):
    text = """
        import hashlib, os, warnings, numpy as np, torch
        warnings.simplefilter("ignore")
        os.mkdir("out")
        for name in ("old.txt", "new.pt", "out/new.pt"):
            torch.save(torch.arange(3), name)
            print(torch.load(name), torch.load(name, mmap=True), hashlib.md5(open(name, "rb").read()).hexdigest())
            torch.jit.save(torch.jit.script(torch.nn.ReLU()), name)
            print(torch.jit.load(name)(torch.ones(1)))
            np.arange(3.0).tofile(name)
            np.memmap(name, float)[0] = 7
            torch.from_file(name, shared=True, size=3, dtype=torch.float64)[1] = 8
            print(np.fromfile(name))
            np.save(name, np.ones(2)), np.savez(name, a=np.ones(2)), np.savetxt(name, np.ones(2))
            print(np.load(name + ".npy", mmap_mode="r"), np.load(name + ".npz")["a"], np.loadtxt(name))
        for name in ("absent/new.pt", "data"):
            try:
                torch.save(1, name)
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        store = torch.distributed.FileStore("out/store", 2)
        store.set("key", "value")
        print(store.get("key"), os.path.exists("out/store"))
    """
    same_as_plain(folder, text)


def test_safetensors_and_tokenizers(folder):
    pytest.importorskip("safetensors"), pytest.importorskip("tokenizers")
    text = """
        import os, numpy as np, safetensors, tokenizers
        from safetensors.numpy import load_file, save_file
        os.mkdir("out")
        open("corpus", "w").write("a b c")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.train(["corpus"], tokenizers.trainers.BpeTrainer(show_progress=False))
        for name in ("old.txt", "new", "out/new"):
            save_file({"w": np.ones(2)}, name)
            with safetensors.safe_open(filename=name, framework="np") as file:
                print(load_file(name), file.keys())
            tokenizer.save(name)
            print(tokenizers.Tokenizer.from_file(name).get_vocab_size())
    """
    same_as_plain(folder, text)


def test_lightning(folder):
    pytest.importorskip("lightning")
    text = """
        import glob, lightning as L, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.loggers import CSVLogger
        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch):
                self.log("loss", loss := self.layer(batch).square().mean())
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4)
        for epochs, resumed in ((3, None), (5, "last")):
            saver = ModelCheckpoint("data", monitor="loss", save_top_k=2, save_last="link")
            options = dict(enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
            trainer = L.Trainer(max_epochs=epochs, callbacks=[saver], logger=CSVLogger("logs"), **options)
            trainer.fit(Model(), loader, ckpt_path=resumed)
        trainer.save_checkpoint("old.txt")
        for name in (saver.best_model_path, "old.txt"):
            print(Model.load_from_checkpoint(name).layer.weight.tolist())
        print(sorted(glob.glob("**", recursive=True)))
    """
    same_as_plain(folder, text)


def test_transformers_trainer(folder):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    text = """
        import glob, tokenizers, torch, transformers as T
        rows = [{"input_ids": torch.arange(4) + row, "labels": torch.arange(4) + row} for row in range(4)]
        config = T.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
        for output in ("data", "runs/new"):
            for steps, resumes in ((3, False), (5, True)):
                T.set_seed(0)
                arguments = T.TrainingArguments(
                    output, max_steps=steps, save_steps=1, eval_steps=1, eval_strategy="steps", save_total_limit=2,
                    load_best_model_at_end=True, report_to=[], use_cpu=True, disable_tqdm=True,
                )
                model = T.GPT2LMHeadModel(config)
                trainer = T.Trainer(model, arguments, T.default_data_collator, rows, rows, processing_class=tokenizer)
                trainer.remove_callback(T.PrinterCallback)
                trainer.train(resume_from_checkpoint=resumes)
            trainer.save_model()
            print(T.GPT2LMHeadModel.from_pretrained(output).lm_head.weight.sum().item())
            print(len(T.PreTrainedTokenizerFast.from_pretrained(output)))
        print(sorted(glob.glob("**", recursive=True)))
    """
    same_as_plain(folder, text)


def test_check_keeps_a_checkpoint_that_is_saved_on_exit(folder):
    text = """
        import os, torch
        w, log = torch.zeros(4, requires_grad=True), open("other.txt", "w")
        try:
            for step in range(1000):
                w.grad = None
                (w - 1).square().mean().backward()
                with torch.no_grad():
                    w -= 0.001 * w.grad
                print(step, file=log)
        finally:
            torch.save(w, os.path.abspath("old.txt"))
    """
    prepare(folder, text)
    before = snapshot(folder)
    result = command(folder, "check", "train.py")
    assert result.returncode == 0 and "held back changes to old.txt, other.txt" in result.stderr
    assert snapshot(folder) == before
