"""RMSNorm and LayerNorm as modules: state dicts, copies, pickles and options."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close as close
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours

from ..support.hard_inputs import Y, near
from ..support.torch_operations import EPS, example, results


@pytest.mark.parametrize(
    ("name", "options"), [("RMSNorm", {"eps": EPS}), ("LayerNorm", {}), ("LayerNorm", {"bias": False})]
)
def test_a_module_stands_in_for_torchs(device, name, options):
    theirs = getattr(torch.nn, name)((3, 8), **options, device=device)
    torch.nn.init.normal_(theirs.weight)
    with torch.device("meta"):
        module = getattr(ours, name)((3, 8), **options)
        assert module(torch.empty(5, 3, 8)).shape == (5, 3, 8)
    module.to_empty(device=device).load_state_dict(theirs.state_dict())
    assert isinstance(module, type(theirs)) and repr(module) == repr(theirs)
    x = torch.randn(5, 3, 8, device=device, requires_grad=True)
    torch.save(module, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded):
        close(results(lambda x, _: each(x), (x, each.weight)), results(lambda x, _: theirs(x), (x, theirs.weight)))  # noqa: B023
    with torch.inference_mode():
        close(module(x + 0), theirs(x))
    for use_reentrant in (False, True):
        x.grad = None
        checkpoint(module, x, use_reentrant=use_reentrant).square().sum().backward()
        close(x.grad, torch.autograd.grad(theirs(x).square().sum(), x)[0])


def test_a_modules_options(device):
    module = ours.RMSNorm(
        4, EPS, device=device, bias=True, weight_offset=1, rounding="before_weight", out_dtype=torch.float64
    )
    assert module.weight.tolist() == module.bias.tolist() == [0] * 4 and "weight_offset=1" in repr(module)
    y = module(example(device)[0])
    assert y.dtype == torch.float64 and y.tolist() == near(Y)
    assert not ours.RMSNorm(4, elementwise_affine=False, bias=True).state_dict()
    with pytest.raises(ValueError, match="rounding is 'twice'"):
        ours.RMSNorm(4, rounding="twice")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.RMSNorm(64, bias=True),
        lambda: ours.RMSNorm(64),
        lambda: ours.LayerNorm(64, weight_offset=1.0),
        lambda: ours.apex.FusedRMSNorm(64),
    ],
)
def test_torchs_encoder_does_not_go_round_the_norm(device, make):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 32, batch_first=True), 2, make())
    for layer in encoder.layers:
        layer.norm1, layer.norm2 = make(), make()
    encoder, x = copy.deepcopy(encoder).to(device).eval(), torch.randn(2, 5, 64, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    # With a mask the encoder passes nested tensors, after reading a bias that apex's RMSNorm does not have.
    for mask in (None, padding) if hasattr(encoder.norm, "bias") else ():
        wanted = encoder(x, src_key_padding_mask=mask)
        with torch.no_grad():
            close(encoder(x, src_key_padding_mask=mask)[~padding], wanted[~padding], atol=1e-4, rtol=1e-4)
    wanted = encoder.layers[0](x)
    with torch.no_grad():
        close(encoder.layers[0](x), wanted, atol=1e-4, rtol=1e-4)
