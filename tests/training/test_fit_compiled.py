"""Under torch.compile, a fitted job has the graphs and results of the plain one, or is refused."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import mtier
from tests.training import support
from tests.training.support import assert_same

REFUSAL = "this model is called from a function that torch.compile has compiled"


class Graphs(list):
    """A backend that notes each graph's operations. Inductor's rounding depends on those."""

    def __call__(self, graph, inputs):
        return aot_autograd(fw_compiler=self._note)(graph, inputs)

    def _note(self, graph, _):
        self.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph.forward)


class Break(nn.LayerNorm):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x).sin()


@pytest.fixture(autouse=True)
def _nothing_compiled(ram):
    torch.compiler.reset()


@pytest.fixture
def fit():
    fitted = []
    yield lambda model: fitted.append(mtier.fit(model, bank_id="ram"))
    for each in fitted:
        each.remove()


def broken():
    model = support.transformer(layers=2)
    model.blocks[1].norms[0] = Break(support.WIDTH)
    return model


def by_layers(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def wrapped(model, backend):
    return torch.compile(model, backend=backend)


@pytest.mark.parametrize("compile_it", [by_layers, in_place, wrapped])
def test_a_compiled_model_has_the_same_graphs_and_results(fit, compile_it):
    def run(prepare):
        torch.compiler.reset()
        prepare(model := broken())
        compiled = compile_it(model, graphs := Graphs())
        losses = support.train(compiled, torch.optim.AdamW(model.parameters()))
        return graphs, losses, model

    plain = run(id)
    assert len(plain[0]) > 1
    assert_same(run(fit), plain)


def by_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


@pytest.mark.parametrize("compile_it", [by_layers, wrapped, by_forward])
def test_compiled_weights_are_not_streamed(compile_it):
    model = support.transformer(layers=1)
    model.blocks[0].up = nn.Sequential(nn.Linear(support.WIDTH, 1 << 14), nn.Linear(1 << 14, 128))
    fitted = mtier.fit(model, bank_id="ram")
    compile_it(model, "eager")(support.batch(0))
    fitted._job.state.limit(0)
    kinds = {type(each) for each in model.blocks.parameters()}
    fitted.remove()
    assert kinds == {nn.Parameter}


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_that_trains_the_model_is_refused(fit, fullgraph):
    fit(model := support.transformer(layers=1))
    step = torch.compile(lambda x: 2 * model(x), backend="eager", fullgraph=fullgraph)
    with pytest.raises(RuntimeError, match=REFUSAL):
        step(support.batch(0))


def test_it_is_refused_though_it_was_compiled_before(fit):
    model = support.transformer(layers=1)
    step = torch.compile(lambda x: 2 * model(x), backend="eager")
    step(support.batch(0))
    fit(model)
    with pytest.raises(RuntimeError, match=REFUSAL):
        step(support.batch(0))


def test_it_is_refused_between_two_graphs(fit):
    fit(model := support.transformer(layers=1))

    @torch.compile(backend="eager")
    def steps(batches):
        for batch in batches:
            torch._dynamo.graph_break()
            model(batch)

    with pytest.raises(mtier.MTierUnsupportedError, match=REFUSAL):
        steps([support.batch(0)])


def test_a_compiled_function_may_evaluate_the_model_and_train_another(fit):
    def run(prepare):
        torch.compiler.reset()
        prepare(model := broken())
        other = support.transformer(layers=1)

        @torch.compile(backend=(graphs := Graphs()))
        def step(batch):
            with torch.no_grad():
                loss = model(batch)
            return loss * other(batch)

        return graphs, step(support.batch(0)).detach()

    plain = run(id)
    assert_same(run(fit), plain)


def test_a_compiled_step_of_its_optimizer_is_refused(fit):
    fit(model := support.transformer(layers=1))
    optimizer = torch.optim.AdamW(model.parameters())
    model(support.batch(0)).backward()
    optimizer.step()
    with pytest.raises(mtier.MTierUnsupportedError, match="optimizer whose step"):
        torch.compile(optimizer.step, backend="eager")()
