"""offload_weights with adapters and quantized weights."""

import copy

import pytest
import torch
from torch import nn

import mtier
from mtier.training import _storage
from tests.training.support import assert_same

# One process imports these libraries, which takes long.
pytestmark = [
    pytest.mark.filterwarnings("error::mtier.MTierWarning"),
    pytest.mark.xdist_group("libraries"),
]


def test_an_adapter_merges_into_a_model_with_tied_embeddings(ram, device):
    # A machine that only checks its GPU may lack them.
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    adapter = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter).to(device).eval()
    mtier.offload_weights(model := copy.deepcopy(plain))
    with pytest.warns(mtier.MTierWarning, match="address"):  # by which it looks for the tie
        plain, model = plain.merge_and_unload(), model.merge_and_unload()
    assert model.config.tie_word_embeddings
    assert_same(model, plain)


def bitsandbytes(bits):
    import bitsandbytes as bnb

    if bits == 4:
        return bnb.nn.Linear4bit(128, 128, quant_type="nf4").to("cpu")
    return bnb.nn.Linear8bitLt(128, 128, has_fp16_weights=False).to("cpu")


def torchao(bits):
    from torchao import quantization

    layer = nn.Linear(128, 128)
    if bits == 4:
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach(), 64, 16), False)
    else:
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("layer", [bitsandbytes, torchao])
def test_quantized_weights_are_streamed_under_training(ram, layer, bits):
    def build():
        torch.manual_seed(0)
        frozen = nn.Sequential(*(layer(bits) for _ in range(6))).requires_grad_(False)
        return nn.Sequential(nn.Linear(128, 128), *frozen)

    def gradient(each):
        loss = each(torch.linspace(0, 1, 512).view(4, 128)).square().sum()
        parts = [part for layer in each[1:] for part in _storage.parts(layer.weight)]
        loaded = sum(hasattr(part, "paged") and part.paged.is_loaded() for part in parts)
        assert loaded <= len(parts) / 2
        return torch.autograd.grad(loss, each[0].weight)

    plain, model = build(), build()
    kind = type(model[1].weight)
    gradient(model)
    weights = mtier.offload_weights(model)
    assert mtier.memory_allocated() == weights.size >= 6 * 128 * 128 * bits / 8
    assert isinstance(model[1].weight, kind)
    assert_same(gradient(model.to("cpu")), gradient(plain))
    weights.restore()
    with mtier.park(model) as parked:
        assert parked.size >= 6 * 128 * 128 * bits / 8
    assert (type(model[1].weight), mtier.memory_allocated()) == (kind, 0)
    assert_same(gradient(model), gradient(plain))


class Packed(nn.Parameter):
    """It unpacks itself for a product."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].data.float() * args[1].scale)
        return super().__torch_function__(function, types, args, kwargs or {})


@pytest.mark.parametrize("shared", [False, True])
def test_a_subclass_keeps_its_behaviour_on_its_way_to_a_device(ram, device, shared):
    model = nn.Linear(8, 8, bias=False).eval()
    model.weight = Packed(torch.ones(8, 8, dtype=torch.uint8), requires_grad=False)
    model.weight.scale = 0.5
    mtier.publish("packed", {"weight": model.weight.data})
    weights = mtier.offload_weights(model, share="packed" if shared else None, device=device)
    assert (weights.size, model.weight.paged.is_loaded()) == (64, False)
    assert model(torch.ones(8, device=device)).tolist() == [4] * 8
    weights.restore()
    assert (type(model.weight), model.weight.device.type) == (Packed, device.type)
