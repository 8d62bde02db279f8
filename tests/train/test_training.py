import numpy as np
import pytest
import torch
from PIL import Image

from edgeproof.datasets import SAMPLE
from edgeproof.runtime import InputError, RequirementError
from edgeproof.runtime.images import to_batch
from edgeproof.train import load_checkpoint, train
from edgeproof.train.augment import AUGMENTATIONS, add_noise, crop_flip_rotate, suits_a_mirror
from edgeproof.train.data import as_input
from edgeproof.train.presets import PRESETS


def test_training_learns_and_the_checkpoint_describes_it(checkpoints, model_name, sample):
    checkpoint = load_checkpoint(checkpoints[model_name])
    answers = checkpoint.model(as_input(torch.tensor(sample.test.items))).argmax(dim=1)
    assert (answers.numpy() == sample.test.labels).mean() > 0.65
    assert checkpoint.info.classes == sample.classes
    assert checkpoint.fingerprints.contains(sample.train.items).all()
    assert not checkpoint.fingerprints.contains(sample.test.items).any()


def test_a_seed_repeats_a_run_and_leaves_the_callers_generator_alone(few, model_name, tmp_path):
    before = torch.get_rng_state()
    weights = []
    for index, seed in enumerate([1, 1, 2]):
        train(model_name, data=few, out=tmp_path / str(index), epochs=1, seed=seed, device="cpu")
        weights.append(load_checkpoint(tmp_path / str(index)).model.head[-1].weight)
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert torch.equal(before, torch.get_rng_state())


def test_data_with_no_splits_is_split_by_the_recorded_seed(few, tmp_path):
    result = train("dcc-ecnn", data=few, out=tmp_path / "model", epochs=1, seed=7)
    assert result.info.training.split_seed == 7
    assert result.info.training.images + result.test_images == 60
    assert 9 <= result.test_images <= 15


def test_photos_of_mixed_sizes_train_at_one_size(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        file = tmp_path / "photos" / "ab"[index % 2] / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40 + index, 200, 3), dtype=np.uint8)).save(file)
    info = train("dcc-ecnn", data=tmp_path / "photos", out=tmp_path / "model", epochs=1).info
    assert (info.input.chw, info.classes) == ((3, 32, 32), ("a", "b"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"size": 8}, "at least 16 pixels"),
        ({"preset": "huge"}, "no preset"),
        ({"learning_rate": 1e30, "epochs": 5}, "became NaN or infinite in epoch .*lower --learning-rate"),
        ({"adversarial": 8}, "did you mean 8/255"),
        ({"adversarial": "-0.1"}, "adversarial: .*greater than 0"),
        ({"method": "trades"}, "give --adversarial"),
        ({"validation": 40}, "up to half"),
        ({"epoch": 1}, "epoch: Extra inputs"),
        ({"architecture": {"solver": "rk4"}}, "dcc-ecnn's architecture: solver"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(few, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train("dcc-ecnn", data=few, out=tmp_path / "model", **options)
    assert [file.name for file in tmp_path.iterdir()] == [few.name]


@pytest.mark.parametrize("model", ["odenet", "sonet"])
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_model_that_diverges_on_any_step_is_not_saved(few, tmp_path, model, epochs):
    with pytest.raises(InputError, match=r"in epoch 1.*lower --learning-rate"):
        train(model, data=few, out=tmp_path / "model", epochs=epochs, learning_rate=1e30, architecture={"channels": 8})
    assert not (tmp_path / "model").exists()


def test_many_small_classes_still_give_a_validation_split(npz, sample, tmp_path):
    data = npz(sample.train.items[:200], np.arange(200) % 40)
    assert train("cnn", data=data, out=tmp_path / "model", epochs=1, validation=10).info.validation_images == 10


def test_one_class_is_refused(npz, sample, tmp_path):
    with pytest.raises(InputError, match="only one class"):
        train("apode", data=npz(sample.train.items[:20], np.full(20, 3)), out=tmp_path / "model")


def test_missing_cuda_is_an_error_and_not_a_fallback(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RequirementError, match="no GPU"):
        train("apode", data=SAMPLE, out=tmp_path / "model", device="cuda")


@pytest.mark.gpu
def test_training_uses_cuda_when_present(model_name, tmp_path):
    result = train(model_name, data=SAMPLE, out=tmp_path / "model", epochs=4)
    assert result.device == "cuda"
    assert result.test_accuracy > 0.7
    assert load_checkpoint(tmp_path / "model").model(torch.rand(1, 1, 28, 28)).isfinite().all()


def test_training_and_the_runtime_make_the_same_tensor():
    pixels = np.arange(768, dtype=np.uint8).reshape(1, 16, 16, 3)
    np.testing.assert_array_equal(as_input(torch.tensor(pixels)), to_batch(pixels))


@pytest.mark.parametrize(
    ("model", "scheduler"),
    [
        ("apode", lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60, 90], 0.2)),
        ("dcc-ecnn", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)),
    ],
)
def test_the_papers_schedules_match_torchs(model, scheduler):
    recipe = PRESETS[model]["paper"].recipe
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=recipe.learning_rate)
    schedule = scheduler(optimizer)
    for epoch in range(recipe.epochs):
        assert recipe.rate_at(epoch / recipe.epochs) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_half_of_the_images_get_noise_at_one_of_three_strengths():
    noisy = add_noise(torch.full((600, 3, 32, 32), 0.5), torch.Generator().manual_seed(0))
    levels, counts = (noisy.std(dim=(1, 2, 3)) * 255 / 5).round().mul(5).unique(return_counts=True)
    assert levels.tolist() == [0, 15, 25, 35]
    assert counts.tolist() == pytest.approx([300, 100, 100, 100], abs=35)


def test_about_half_of_the_images_are_mirrored_and_none_is_blurred():
    images = torch.zeros(200, 1, 24, 32)
    images[..., :16] = 1
    moved = crop_flip_rotate(images, torch.Generator().manual_seed(0))
    assert moved.unique().tolist() == [0, 1]
    assert (moved[:, 0, 12, 8] + moved[:, 0, 12, 23] == 1).all()
    assert 70 < moved[:, 0, 12, 8].sum() < 130


def test_crop_rotate_never_mirrors():
    images = torch.zeros(200, 1, 24, 32)
    images[..., :16] = 1
    moved = AUGMENTATIONS["crop-rotate"](images, torch.Generator().manual_seed(0))
    assert moved[:, 0, 12, 8].all() and not torch.equal(moved, images)


@pytest.mark.parametrize(
    ("classes", "asked", "used"),
    [
        ("0 1 2 3 4 5 6 7 8 9", None, "crop-rotate"),
        ("b d p q left right one two three four", None, "crop-rotate"),
        ("airplane automobile bird cat deer dog frog horse ship truck", None, "crop-flip-rotate"),
        ("0 1 2 3 4 5 6 7 8 9", "crop-flip-rotate", "crop-flip-rotate"),
    ],
)
def test_images_are_mirrored_only_if_that_is_asked_for_or_known_to_suit(npz, sample, tmp_path, classes, asked, used):
    data = npz(sample.train.items[:20], classes=classes.split())
    result = train("dcc-ecnn", data=data, out=tmp_path / "model", epochs=1, augmentation=asked)
    assert load_checkpoint(tmp_path / "model").info.recipe.augmentation == used
    assert any("not mirrored" in note for note in result.notes) == (used == "crop-rotate")


def test_the_sample_is_still_mirrored(sample):
    assert suits_a_mirror(sample.classes)
