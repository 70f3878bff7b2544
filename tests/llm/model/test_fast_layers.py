import peft
import pytest
import torch
from torch import nn

from rl_engine import backends
from rl_engine.llm.model import fast_layers
from tests.llm import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(1, 19), (2, 33, 19), (500, 19), (0, 19)])
def test_a_decoding_linear_gives_the_plain_answer(shape, spy):
    layer, x = nn.Linear(19, 45), torch.randn(shape)
    forwards = fast_layers.for_decoding(layer, CPU, torch.float32)
    with torch.no_grad(), fast_layers.replacing(forwards), spy:
        got = layer(x)
    torch.testing.assert_close(got, layer(x))
    assert len(spy.kernels) == (0 < x.numel() < 500 * 19)
    assert "forward" not in vars(layer)


def test_forcing_pytorch_leaves_the_layers_alone():
    with backends.use("torch"):
        assert fast_layers.for_decoding(nn.Linear(2, 2), CPU, torch.float32) == {}


def test_a_lean_mlp_keeps_half_and_repeats_no_product(spy):
    mlp = tiny.model().model.layers[0].mlp
    x = torch.randn(1, 7, mlp.down_proj.out_features, requires_grad=True)
    kept, gradients = [], []
    for forwards in ({}, fast_layers.for_updating(mlp, CPU)):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        )
        with spy:
            with fast_layers.replacing(forwards), hooks:
                y = mlp(x)
            gradients.append(torch.autograd.grad(y.square().sum(), (x, *mlp.parameters())))
        kept.append(sum(t.numel() == 7 * mlp.down_proj.in_features for t in saved))
    assert kept == [4, 2]
    assert sum(call[0] == torch.ops.aten.mm.default for call in spy.calls) == 2 * 9
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_an_mlp_with_the_same_parts_but_a_clamp_is_left_alone():
    mlp = tiny.model().model.layers[0].mlp

    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    mlp.__class__ = Clamped
    assert fast_layers.for_updating(mlp, CPU) == {}


def test_a_hook_inside_an_mlp_runs_once_a_pass(tmp_path):
    trainer, calls = tiny.trainer(tmp_path / "run", steps=1), []
    trainer.model.model.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    trainer.train()
    assert sum(calls) == 1


@pytest.mark.parametrize("alpha", [3, 6, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_lean_lora_rounds_exactly_as_peft_does_in_16_bits(alpha, dtype):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=alpha, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(19, 45)), config).eval()
    x, results = torch.randn(2, 7, 19, requires_grad=True), []
    trained = [p for p in model.parameters() if p.requires_grad]
    lean = fast_layers.for_adapters(model)
    for forwards in ({}, lean):
        with fast_layers.replacing(forwards), torch.autocast("cpu", dtype):
            y = model(x)
        results.append([y, *torch.autograd.grad(y.float().square().sum(), (x, *trained))])
    assert len(lean) == 1
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_adapter_calls_a_base_that_has_a_hook():
    config = peft.LoraConfig(r=3, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(19, 45)), config).eval()
    model.get_base_model()[0].base_layer.register_forward_hook(lambda *call: 2 * call[-1])
    x = torch.randn(2, 7, 19)
    expected = model(x)
    decoding = fast_layers.for_decoding(model, CPU, torch.float32)
    for forwards in (fast_layers.for_adapters(model), decoding):
        with torch.no_grad(), fast_layers.replacing(forwards):
            torch.testing.assert_close(model(x), expected)


def test_full_fine_tuning_on_a_gpu_has_no_replacement():
    assert fast_layers.for_updating(tiny.model(), torch.device("cuda")) == {}
