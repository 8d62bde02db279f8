import pytest
import torch

from edgeproof.train.models import DccEcnn, DccEcnnConfig


@pytest.mark.parametrize("options", [{}, {"blocks": 3, "stem": "3x3"}])
def test_paths_are_wired_1_2_and_2_3_and_3_1(options):
    model = DccEcnn(DccEcnnConfig(stem_channels=8, growth=4, depths=(1, 2, 3), **options), 3, 10).eval()
    seen = {}
    for module in [model.head, *(path for stage in model.stages for path in stage.paths)]:
        module.register_forward_hook(lambda module, inputs, output: seen.update({module: (inputs[0], output)}))
    model(torch.rand(2, 3, 32, 32))

    for before, after in zip(model.stages, model.stages[1:], strict=False):
        one, two, three = (seen[path][1] for path in before.paths)
        for path, pair in zip(after.paths, [(one, two), (two, three), (three, one)], strict=True):
            assert torch.equal(seen[path][0], torch.cat(pair, dim=1))
    assert torch.equal(seen[model.head][0], torch.cat([seen[path][1] for path in model.stages[-1].paths], dim=1))


def test_the_paper_preset_has_2_7_million_parameters_and_shrinks_cifar_to_8x8():
    model = DccEcnn(DccEcnnConfig(), 3, 10)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == 2.7
    assert model.stem(torch.rand(1, 3, 32, 32)).shape == (1, 64, 8, 8)


def test_without_cross_connections_a_path_reads_only_its_own():
    model = DccEcnn(DccEcnnConfig(stem_channels=8, growth=4, depths=(1, 2, 3), cross_connected=False), 3, 10)
    seen = []
    model.stages[1].paths[0].register_forward_hook(lambda *call: seen.append(call[2]))
    model(torch.rand(2, 3, 32, 32))
    seen[0].sum().backward()
    assert [next(path.parameters()).grad is not None for path in model.stages[0].paths] == [True, False, False]
