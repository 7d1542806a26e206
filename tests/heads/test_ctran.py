from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from devtools import DEVICE
from devtools.baselines.ctran import EncoderCTran, PaperCTran
from devtools.memory import measure_peak_bytes
from mlkernels import CTranHead
from mlkernels.heads.ctran import attention
from mlkernels.heads.ctran.labels import sample_states


def build_head(classes=7, **options):
    sizes = {"num_layers": 2, "num_heads": 2, "dropout": 0.0, "device": DEVICE}
    return CTranHead(12, classes, **sizes | options)


def make_features(batch_size=3):
    return torch.randn(batch_size, 12, 2, 3, device=DEVICE)


def make_known(labels=7, batch_size=3):
    return torch.randint(-1, 2, (batch_size, labels), device=DEVICE)


def make_labels(labels=7, batch_size=3):
    return torch.rand(batch_size, labels, device=DEVICE) < 0.4


def test_golden(golden, backend):
    tensors = golden("ctran")
    head, x = CTranHead.from_state_dict(tensors).eval(), tensors["input.features"].requires_grad_()
    logits = head(x, tensors["input.known"])
    assert_close(logits, tensors["output.logits"])
    (grad,) = torch.autograd.grad(logits, x, tensors["input.cotangent"])
    assert_close(grad, tensors["output.input_grad"])
    with torch.no_grad():
        assert_close(head(x), tensors["output.logits_all_unknown"])
        assert_close(head.for_inference()(x, tensors["input.known"]), tensors["output.logits"])


@pytest.mark.parametrize("layers", [1, 2])
def test_equals_torch_layers_in_values_and_every_gradient(backend, layers):
    baseline, x, known = PaperCTran(12, 7, layers).to(DEVICE).eval(), make_features(), make_known()
    head = CTranHead.from_state_dict(baseline.state_dict()).eval()
    assert_close(head(x, known), baseline(x, known))
    assert_close(head(x, known), EncoderCTran(baseline).eval()(x, known))
    for module in (head, baseline):
        module(x, known).square().sum().backward()
    upstream = CTranHead.from_state_dict({n: p.grad for n, p in baseline.named_parameters()})
    for name, parameter in head.named_parameters():
        assert_close(parameter.grad, upstream.state_dict()[name], rtol=1e-4, atol=1e-5)
    assert not head.tokens.state_embedding.weight.grad[0].any()


def test_class_attention_equals_last_layer_attention_to_image_tokens():
    baseline, x, known = PaperCTran(12, 7).to(DEVICE).eval(), make_features(), make_known()
    baseline(x, known)
    expected = F.normalize(baseline.attention[-1][:, 6:, :6], p=1, dim=2)
    head = CTranHead.from_state_dict(baseline.state_dict()).eval()
    assert_close(head.class_attention(x, known), expected)


def test_extra_labels_are_labels_without_a_logit():
    whole, x, known = build_head(9).eval(), make_features(), make_known(9)
    state = whole.state_dict()
    head = CTranHead.from_state_dict(state | {k: state[k][:7] for k in ("weight", "bias")}).eval()
    assert_close(head(x, known), whole(x, known)[:, :7])
    assert_close(head.class_attention(x, known), whole.class_attention(x, known)[:, :7])
    assert not torch.allclose(head(x, known), head(x, F.pad(known[:, :7], (0, 2), value=-1)))


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("options", [{}, {"embed_dim": 10, "num_extra_labels": 2}])
def test_for_inference_and_from_state_dict_give_the_same_logits(layers, options):
    head, x = build_head(num_layers=layers, **options).eval(), make_features()
    known = make_known(head.num_labels)
    for copy in (head.for_inference(), CTranHead.from_state_dict(head.state_dict()).eval()):
        assert_close(copy(x, known), head(x, known))
        assert_close(copy(x), head(x))
        assert copy(x[:0]).shape == (0, 7)


def test_masks_reveal_a_uniform_number_of_true_labels():
    targets = make_labels(8 + 3, 7000).float()
    states = sample_states(targets, 8, 11)
    is_revealed = states > 0
    assert torch.equal(states[is_revealed], targets[is_revealed].long() + 1)
    for part, max_size in ((is_revealed[:, :8], 6), (is_revealed[:, 8:], 3)):
        frequencies = part.sum(1).bincount() / len(part)
        assert frequencies.tolist() == pytest.approx(
            [1 / (max_size + 1)] * (max_size + 1), abs=0.02
        )
        by_label = part.float().mean(0).tolist()
        assert by_label == pytest.approx([max_size / 2 / len(by_label)] * len(by_label), abs=0.02)


def test_unannotated_labels_are_not_revealed_and_have_no_loss():
    head, x, labels = build_head().eval(), make_features(), make_known()
    is_annotated = labels >= 0
    assert not sample_states(labels.repeat(50, 1).float(), 7, 7)[~is_annotated.repeat(50, 1)].any()
    out = head(x, labels=labels)
    logits, targets = out.logits[is_annotated], labels[is_annotated].float()
    assert_close(out.loss, F.binary_cross_entropy_with_logits(logits, targets))


def test_soft_targets_and_extra_labels_that_are_not_given_stay_unknown():
    targets = torch.tensor([[0.3, 1, 0, 0.9]], device=DEVICE).repeat(100, 1)
    assert sample_states(targets, 4, 6).any(0).tolist() == [False, True, True, False, False, False]


def test_loss_is_the_mean_over_hidden_classes():
    head, x, labels = build_head(), make_features(), make_labels()
    torch.manual_seed(1)
    out = head(x, labels=labels)
    torch.manual_seed(1)
    known = sample_states(labels.float(), 7, 7) - 1
    hidden = known == -1
    assert not hidden.all()
    assert_close(out.logits, head(x, known))
    expected = F.binary_cross_entropy_with_logits(out.logits[hidden], labels[hidden].float())
    assert_close(out.loss, expected)
    assert_close(head(x, known, labels=labels).loss, expected)


def test_eval_mode_reveals_nothing():
    head, x = build_head().eval(), make_features()
    assert_close(head(x, labels=make_labels()).logits, head(x))


def test_every_label_known_gives_a_zero_loss_and_finite_gradients():
    head, labels = build_head(), make_labels()
    loss = head(make_features(), labels.long(), labels=labels).loss
    loss.backward()
    assert loss == 0
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_learns_a_label_from_another_that_is_known():
    head, x = build_head(2, num_layers=1), make_features(1).expand(64, -1, -1, -1)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        head(x, labels=make_labels(1, 64).expand(-1, 2)).loss.backward()
        optimizer.step()
    absent, present = head.eval()(x[:2], torch.tensor([[0, -1], [1, -1]], device=DEVICE))[:, 1]
    assert absent.sigmoid() < 0.1 < 0.9 < present.sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_known_may_have_any_signed_dtype(dtype):
    head, x, known = build_head(), make_features(), make_known()
    assert torch.equal(head(x, known.to(dtype)), head(x, known))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"known": torch.ones(3, 7, dtype=torch.bool)}, TypeError, "signed dtype"),
        ({"known": torch.ones(3, 7, dtype=torch.uint8)}, TypeError, "signed dtype"),
        ({"known": torch.full((3, 7), 2)}, ValueError, r"\(present\), got 2"),
        ({"known": torch.full((3, 7), -2)}, ValueError, "got -2"),
        ({"known": torch.full((3, 7), 0.5)}, ValueError, "got 0.5"),
        ({"known": torch.full((3, 7), torch.nan)}, ValueError, "got nan"),
        ({"known": torch.zeros(3, 6)}, ValueError, r"\[B, 7\], got \[3, 6\]"),
        ({"known": torch.zeros(1, 7)}, ValueError, "B = 3"),
        ({"known": torch.zeros(3, 7, device="meta")}, ValueError, "meta but features is on cpu"),
        ({"labels": torch.full((3, 7), -2)}, ValueError, "labels must be from 0 to 1"),
        ({"labels": torch.zeros(3)}, ValueError, r"labels must be \[B, N\]"),
    ],
)
def test_invalid_calls(call, error, message):
    with pytest.raises(error, match=message):
        build_head(device="cpu")(make_features().cpu(), **call)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 5}, "multiple"),
        ({"num_layers": 0}, "num_layers"),
        ({"classes": 10**6}, "at most"),
    ],
)
def test_invalid_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        build_head(**options)


def test_invalid_checkpoint_error_message():
    upstream = {f"module.{k}": v for k, v in PaperCTran(12, 7).state_dict().items()}
    del upstream["module.self_attn_layers.2.transformer_layer.self_attn.in_proj_weight"]
    with pytest.raises(KeyError, match=r"layers\.2\.transformer_layer\.self_attn\.in_proj_weight"):
        CTranHead.from_state_dict({"state_dict": upstream})
    with pytest.raises(ValueError, match="num_heads=2"):
        build_head(num_heads=4).load_state_dict(build_head().state_dict())


def test_a_checkpoint_trained_without_masks_adds_no_state():
    baseline, x = PaperCTran(12, 7).eval(), make_features().cpu()
    state = baseline.state_dict() | {"known_label_lt.weight": torch.randn(3, 12)}
    head = CTranHead.from_state_dict(state, use_lmt=False).eval()
    assert_close(head(x), baseline(x, torch.full((3, 7), -1)))  # Its "unknown" row is zero.


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("where", [(1, 0, 0, 0), 1])
def test_nan_does_not_propagate_to_other_samples(layers, where):
    head = build_head(num_layers=layers).eval()
    x = torch.randn(3, 12, 24, 24, device=DEVICE)  # Enough tokens to fill a block of keys.
    x[where] = torch.nan
    for logits in (head(x), torch.no_grad()(head)(x), head.for_inference()(x)):
        assert logits[1].isnan().all()
        assert logits[::2].isfinite().all()


def test_second_derivatives():
    head = CTranHead(4, 2, num_layers=2, num_heads=2, dropout=0, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(head, torch.randn(1, 2, 4).double().requires_grad_())


@pytest.mark.parametrize("options", [{}, {"embed_dim": 16}])
def test_autocast(backend, options):
    head, x, known = build_head(**options), make_features(), make_known()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, inference_model = (
            head(x.bfloat16(), known, labels=make_labels()),
            head.for_inference()(x, known),
        )
    out.loss.backward()
    assert (out.logits.dtype, inference_model.dtype) == (torch.bfloat16, torch.bfloat16)
    assert out.loss.dtype == torch.float32
    for logits in (out.logits, inference_model):
        assert_close(logits.float(), head(x, known), atol=0.05, rtol=0)


def test_meta_construction_then_reset():
    head = build_head(device="meta", embed_dim=16).to_empty(device=DEVICE)
    for parameter in head.parameters():
        parameter.data.fill_(torch.nan)
    head.reset_parameters()
    assert head(make_features(), make_known()).isfinite().all()


def test_compiles_once_for_any_batch():
    head, labels = build_head(dropout=0.1, num_extra_labels=2), 9
    compiled = torch.compile(deepcopy(head), fullgraph=True, dynamic=True, backend="eager")
    compiled(make_features(5), labels=make_labels(labels, 5)).loss.backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(make_features(4), labels=make_labels(labels, 4)).loss.isfinite()


@pytest.mark.parametrize("inference_model", [False, True])
def test_exports_with_a_dynamic_batch(inference_model):
    head, batch_size = build_head(num_extra_labels=2).eval(), {0: torch.export.Dim("batch")}
    module = head.for_inference() if inference_model else head
    program = torch.export.export(
        module, (make_features(), make_known(9)), dynamic_shapes=(batch_size, batch_size)
    )
    x, known = make_features(5), make_known(9, 5)
    assert_close(program.module()(x, known), head(x, known))


def test_checkpoint_without_its_last_layer_raises():
    native = {k: v for k, v in build_head().state_dict().items() if not k.startswith("layers.1.")}
    with pytest.raises(KeyError, match=r"layers\.1\."):
        CTranHead.from_state_dict(native)
    upstream = {k: v for k, v in PaperCTran(12, 7).state_dict().items() if "layers.2." not in k}
    with pytest.raises(KeyError, match=r"layers\.2\."):
        CTranHead.from_state_dict(upstream, num_layers=3)
    with pytest.raises(ValueError, match="2 layers, expected num_layers=1"):
        CTranHead.from_state_dict(upstream, num_layers=1)


def test_add_classes_keeps_the_existing_classes_and_extra_labels():
    head, x = build_head(num_extra_labels=2).eval(), make_features()
    state = deepcopy(head.state_dict())
    assert head.add_classes(3) is head
    embedding = head.tokens.label_embedding.weight
    assert_close(torch.cat([embedding[:7], embedding[10:]]), state["tokens.label_embedding.weight"])
    assert_close((head.weight[:7], head.bias[:7]), (state["weight"], state["bias"]))
    constructed, known = build_head(10, num_extra_labels=2).eval(), make_known(12)
    constructed.load_state_dict(head.state_dict())
    for module in (head, head.for_inference()):
        assert_close(module(x, known), constructed(x, known))
    with pytest.raises(ValueError, match="at most 65,536 labels"):
        head.add_classes(2**16)


def test_attention_in_blocks_of_queries(monkeypatch):
    head, x, known = build_head(20), make_features().requires_grad_(), make_known(20)

    def run_head():
        outputs = head(x, known), head.class_attention(x, known)
        return outputs, torch.autograd.grad(sum(out.square().sum() for out in outputs), x)

    expected = run_head()
    monkeypatch.setattr(attention, "_MAX_SCORE_COUNT", 1)
    assert_close(run_head(), expected)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_class_attention_memory_is_not_quadratic(monkeypatch, grad_mode):
    monkeypatch.setattr(attention, "_MAX_SCORE_COUNT", 2**16)
    head, x = build_head(1000, device="cpu").eval(), make_features(1).cpu()
    score_bytes = 2 * 1000 * 1000 * 4
    with grad_mode():
        assert measure_peak_bytes(lambda: head.class_attention(x), x.device) < score_bytes / 4


def test_grad_checkpointing_reduces_memory():
    head, x, peak_bytes = build_head(100, num_layers=4, dropout=0.1), make_features(8), []
    for enable in (False, True):
        head.set_grad_checkpointing(enable)
        peak_bytes.append(measure_peak_bytes(lambda: head(x).sum().backward(), x.device))
    assert peak_bytes[1] < 0.6 * peak_bytes[0]
