"""The rules about samples and saved weights, and what `check` says of the loaders."""

import io
import sys

import pytest
import samples
from programs import SGD, need_saved_tensors

import gradwatch
from gradwatch.report.page import page

TRAIN = """
def train(steps=5):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
import copy, io
def save(content):
    torch.save(content, io.BytesIO())
first = copy.deepcopy(model.state_dict())
"""
LOADERS = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
torch.manual_seed(0)
X, Y = torch.randn(200, 4), torch.arange(200) % 2
def rows(start, stop):
    return TensorDataset(X[start:stop].clone(), Y[start:stop].clone())
def fit(data, epochs=2, **options):
    global model
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for x, y in DataLoader(data, 16, **options):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
@torch.no_grad()
def score(data, **options):
    return [model(x) for x, y in DataLoader(data, 16, **options)]
"""
FLIPPED = """
class Flipped(Dataset):
    def __len__(self): return 150
    def __getitem__(self, index): return X[index].flip(0) if torch.rand(()) < 0.5 else X[index], Y[index]
"""


def found(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


@pytest.mark.parametrize(
    "ending",
    [
        "save({key: value for key, value in model.state_dict().items() if 'lora' in key})",
        "save({'model': first, 'optimizer': optimizer.state_dict(), 'epoch': 3})",
        "from safetensors.torch import save as dump\ndump(first)",
    ],
)
def test_a_save_without_trained_values_warns(run, ending):
    if "safetensors" in ending:
        pytest.importorskip("safetensors")
    assert found(run(SGD, TRAIN, "train()", ending)) == [("unsaved-param", "warning")]


@pytest.mark.parametrize(
    "program",
    [
        "train()\nsave(model)",
        "train()\nsave({key: value.half() for key, value in model.state_dict().items()})",
        "train()\nbest = copy.deepcopy(model.state_dict())\ntrain()\nsave(best)",
        "train()\nsave({key: (value + first[key]) / 2 for key, value in model.state_dict().items()})",
        "train()\nsave(model.state_dict())\ntrain()\nsave(first)",
        "train()\nsave(model[0].state_dict())\nsave(model[2].state_dict())",
        "train()\nsave({'predictions': model(x).detach()})",
        "save(first)\ntrain()",
        "train()\nsave(first)\nsave({key: value > 0 for key, value in model.state_dict().items()})",
        "train()\nsave([first, [value.cpu().numpy() for value in model.state_dict().values()]])",
        "train()\nsave([first, model[0].weight[:1, :3] * 2])",
    ],
)
def test_other_saves_are_silent(run, program):
    assert found(run(SGD, TRAIN, program)) == []


def test_a_part_that_is_not_saved_is_a_note(run):
    [note] = run(SGD, TRAIN, "train()\nsave(model[0].state_dict())").report.findings
    assert (note.severity, note.tensors) == ("note", ("model.2.weight",))


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("fit(rows(0, 150))\nscore(rows(130, 200))", [("leaked-samples", "warning")]),
        ("fit(rows(0, 150), drop_last=True, shuffle=True)\nscore(rows(0, 150))\nscore(rows(150, 200))", []),
        ("fit(rows(0, 150))\nscore(rows(0, 50))", [("leaked-samples", "note")]),
        ("fit(rows(0, 150))\nscore(rows(0, 200))", []),
        (FLIPPED + "fit(Flipped(), 1)\nscore(rows(0, 100))", []),
        ("X = (X > 0).float()\nfit(rows(0, 20))\nscore(rows(20, 200))", []),
        ("for k in (0, 50):\n  fit(rows(k, k + 100))\n  score(rows(k + 100, 200))", []),
        ("fit(rows(0, 150))\nscore(rows(150, 200), drop_last=True)", [("dropped-samples", "warning")]),
        ("fit(rows(0, 150))\nscore(rows(152, 200), drop_last=True)", []),
        ("fit(rows(0, 10), drop_last=True)", [("dropped-samples", "warning")]),
    ],
)
def test_evaluations(run, program, expected):
    assert found(run(LOADERS, program, experiments=True)) == expected


PREDICT = """
@torch.no_grad()
def predict(*tensors):
    return [model(batch[0]) for batch in DataLoader(TensorDataset(*tensors), 16, drop_last=True)]
def resume(data):
    for x, y in DataLoader(data, 16):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
data, model = rows(0, 200), nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def part(start, stop):
    return Subset(data, range(start, stop))
"""


@pytest.mark.parametrize(
    ("program", "notes"),
    [
        pytest.param("fit(part(0, 150))\npredict(X[150:])", ["dropped-samples"], id="no labels"),
        pytest.param("fit(part(0, 150))\npredict(X[150:], -X[150:])", ["dropped-samples"], id="two views"),
        pytest.param(
            "fit(part(0, 150))\nscore(part(150, 200), drop_last=True, shuffle=True)",
            ["dropped-samples"],
            id="a random sample",
        ),
        pytest.param(
            "fit(part(0, 150))\nmodel.eval()\nfor x, y in DataLoader(part(150, 200), 16, drop_last=True):\n"
            "  torch.autograd.grad(model(x).sum(), model.weight)",
            ["dropped-samples"],
            id="gradients",
        ),
        pytest.param(
            "model = nn.Sequential(nn.BatchNorm1d(4), model)\n"
            "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"
            "resume(part(0, 150))\nscore(part(150, 200), drop_last=True)",
            ["dropped-samples"],
            id="running statistics",
        ),
        pytest.param(
            "fit(part(0, 150))\nscore(part(150, 200), drop_last=True)\nscore(part(198, 200))", [], id="the rest"
        ),
        pytest.param(
            "for n in (10, 40):\n  fit(part(0, n), drop_last=True)", ["dropped-samples"], id="a growing buffer"
        ),
        pytest.param(
            "fit(part(0, 150))\nscore(part(150, 200))\nscore(part(100, 180))",
            ["leaked-samples"],
            id="a clean score too",
        ),
        pytest.param(
            "resume(part(0, 100))\nmodel.reset_parameters()\nresume(part(100, 150))\n"
            "score(Subset(data, [*range(50), 199]))",
            ["leaked-samples"],
            id="a reset",
        ),
        pytest.param(
            "fit(part(0, 100))\nfit(part(100, 150))\nscore(Subset(data, [*range(50), 199]))", [], id="two models"
        ),
        pytest.param(
            "class Moved(Dataset):\n  def __getitem__(self, at): return X[at + start], Y[at + start]\n"
            "data, start = Moved(), 0\nfit(part(0, 60))\nstart = 100\nscore(part(40, 80))",
            ["leaked-samples"],
            id="a data set with modes",
        ),
        pytest.param(
            "half = part(0, 100)\nfit(half)\nhalf.indices = range(100, 200)\nscore(half)", [], id="new indices"
        ),
    ],
)
def test_what_a_correct_program_may_do_is_at_most_a_note(run, program, notes):
    assert found(run(LOADERS, PREDICT, program, experiments=True)) == [(rule, "note") for rule in notes]


@pytest.mark.skipif(sys.platform != "linux", reason="the workers are forked")
def test_workers_that_only_count_steps_get_a_note(run, on_host):
    program = """
        class Steps(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(range(24))
        for steps in DataLoader(Steps(), 8, num_workers=2, multiprocessing_context="fork"):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    assert found(run(LOADERS, PREDICT, program, experiments=True)) == [("repeated-samples", "note")]


def test_an_overlap_is_found_from_the_indices_before_an_epoch_has_ended(run):
    program = """
        data, model = rows(0, 200), nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _, (x, y) in zip(range(2), DataLoader(Subset(data, range(150)), 4)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        score(Subset(data, range(140, 200)))
    """
    assert (
        run(LOADERS, program, experiments=True).only("leaked-samples").message.startswith("10 of the evaluation's 60")
    )


def test_check_says_what_the_model_saw(run, visit):
    report = run(LOADERS, "fit(rows(0, 150), shuffle=True)\nscore(rows(130, 200))", experiments=True).report
    report.print(file=(text := io.StringIO()))
    for shown in (text.getvalue(), visit(page(report)).inner_text("#samples")):
        words = " ".join(shown.split())
        assert "training 150 samples, 150 distinct, shuffled" in words and "50% class 0, 50% class 1" in words
        assert "evaluation 70 samples, 20 of them equal to a row that was trained on" in words
    assert run(LOADERS, "fit(rows(0, 150))", experiments=True).report.data[-1].summary == "none was seen"


def test_of_many_training_sets_the_first_are_shown_though_one_comes_back(run):
    program = """
        sets = [rows(0, size) for size in (40, 50, 60, 70)]
        for data in (*sets, sets[0]):
            fit(data)
    """
    seen = run(LOADERS, program, experiments=True).report.data
    assert [entry.summary.split()[0] for entry in seen[:-1]] == ["40", "50", "60"]


@pytest.mark.parametrize(("blank", "rules"), [(0, ["wrong-labels"]), (5, [])])
def test_ctc_targets_must_not_hold_the_blank(run, on_host, blank, rules):
    need_saved_tensors()
    program = f"""
        import torch
        layer = torch.nn.Linear(4, 6)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        targets = torch.tensor([[0, 1, 5], [2, 3, 4]])
        for _ in range(4):
            optimizer.zero_grad()
            scores = layer(torch.randn(9, 2, 4)).log_softmax(-1)
            torch.nn.functional.ctc_loss(scores, targets, (9, 9), (2, 3), blank={blank}).backward()
            optimizer.step()
    """
    assert run(program).rules == rules


LANGUAGE_MODEL = """
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
core = Tokenizer(models.WordLevel({{word: at for at, word in enumerate(["<pad>", "</s>", *"abcdef"])}}, "<pad>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="{pad}")
texts = [tokenizer(" ".join("abcdefabc"[n % 5 : n % 5 + 2 + n % 3]) + " {end}") for n in range(32)]
model = torch.nn.Sequential(torch.nn.Embedding(8, 8), torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(texts, 8, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:]).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("pad", "end", "severities", "sample"),
    [("</s>", "</s>", ["warning"], "«a b»</s>"), ("<pad>", "</s>", [], "«a b </s>»"), ("<pad>", "", ["note"], "«a b»")],
)
def test_the_end_token_has_to_be_trained(run, capfd, tmp_path, on_host, pad, end, severities, sample):
    pytest.importorskip("transformers")
    report = run(LANGUAGE_MODEL.format(pad=pad, end=end), experiments=True, quiet=False).report
    assert [finding.severity for finding in report.findings if finding.rule == "wrong-labels"] == severities
    report.save(tmp_path / "out.json")
    assert sample in capfd.readouterr().err and "a b" not in (tmp_path / "out.json").read_text().replace("a ba", "")


@pytest.mark.parametrize(
    ("old", "new", "severities"),
    [
        ('batch["labels"][:, 1:]', 'batch["input_ids"].where(batch["attention_mask"] > 0, -100)[:, 1:]', []),
        ('batch["labels"][:, 1:]', "torch.full((8, 8, batch['labels'].shape[1] - 1), 1 / 8)", ["note"]),
        ('+ " </s>"', '+ " <pad> </s>"', ["note"]),
        ('" ".join("abcdefabc"[n % 5 : n % 5 + 2 + n % 3])', '"abcdef"[n % 6] + " </s> " + "abcdef"[n % 5]', ["note"]),
    ],
    ids=["other labels", "soft labels", "another stop token", "answers of one token"],
)
def test_an_end_token_that_may_be_ignored_on_purpose_does_not_warn(run, on_host, old, new, severities):
    pytest.importorskip("transformers")
    program = LANGUAGE_MODEL.format(pad="</s>", end="</s>").replace(old, new)
    program = program.replace('eos_token="</s>"', 'eos_token="</s>", unk_token="<pad>"')
    findings = run(program, experiments=True).report.findings
    assert [finding.severity for finding in findings if finding.rule == "wrong-labels"] == severities


RANKS = """
import sys, torch
from torch.utils.data import DataLoader, DistributedSampler
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
data, model = torch.randn(128, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in DataLoader(data, 8, sampler=DistributedSampler(data) if "split" in sys.argv else None):
    x = x.chunk(2)[torch.distributed.get_rank()] if "sliced" in sys.argv else x
    optimizer.zero_grad()
    (model(x) - 1).square().mean().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "expected"), [("whole", [("repeated-samples", (0, 1))]), ("split", []), ("sliced", [])]
)
def test_ranks_must_split_the_data(tmp_path, word, expected):
    samples.write(tmp_path, RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    samples.command(tmp_path, "check", "--json", "out.json", *torchrun, "train.py", word, check=True)
    assert [(found.rule, found.ranks) for found in gradwatch.load(tmp_path / "out.json").findings] == expected
