"""Models of other families: run.py --module further_models"""

import torch.nn.functional as F
from torch import nn

from workloads import Setup, Step, image_training, training


def vit_train(s: Setup) -> Step:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(num_labels=1000, num_hidden_layers=s.size(12, 2), image_size=s.size(224, 96))
    model = ViTForImageClassification(config).to(s.device).train()
    images = s.randn(s.size(64, 8), 3, config.image_size, config.image_size)
    labels = s.randint(1000, len(images))
    return training(s, model, lambda: model(images, labels=labels).loss)


def t5_train(s: Setup) -> Step:
    from transformers import T5Config, T5ForConditionalGeneration

    layers, vocab = s.size((6, 32128), (2, 4096))
    config = T5Config(num_layers=layers, vocab_size=vocab, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).to(s.device).train()
    source, target = s.randint(vocab, *s.size((32, 512), (4, 128))), s.randint(vocab, *s.size((32, 128), (4, 64)))
    return training(s, model, lambda: model(source, labels=target, use_cache=False).loss)


def convnext_train(s: Setup) -> Step:
    from torchvision.models import convnext_tiny

    return image_training(s, convnext_tiny())


def bart_train(s: Setup) -> Step:
    from transformers import BartConfig, BartForConditionalGeneration

    layers, width, vocab = s.size((4, 1024, 50265), (1, 256, 4096))
    config = BartConfig(encoder_layers=layers, decoder_layers=layers, d_model=width, vocab_size=vocab)
    model = BartForConditionalGeneration(config).to(s.device).train()
    source, target = s.randint(vocab, *s.size((16, 512), (4, 128))), s.randint(vocab, *s.size((16, 256), (4, 64)))
    return training(s, model, lambda: model(source, labels=target, use_cache=False).loss)


def channels_first_training(s: Setup, model: nn.Module, gpu_batch: int) -> Step:
    """In PyTorch's default layout."""
    model.to(s.device).train()
    batch, side = s.size((gpu_batch, 224), (8, 64))
    images, labels = s.randn(batch, 3, side, side), s.randint(1000, batch)
    return training(s, model, lambda: F.cross_entropy(model(images), labels))


def vgg_train(s: Setup) -> Step:
    from torchvision.models import vgg13_bn

    return channels_first_training(s, vgg13_bn(), 64)


def mobilenet_train(s: Setup) -> Step:
    from torchvision.models import mobilenet_v2

    return channels_first_training(s, mobilenet_v2(), 128)


def speech_train(s: Setup) -> Step:
    """cuDNN's LSTM and a CTC loss, which both keep their eager kernels."""
    batch, frames, width = s.size((32, 300, 512), (2, 20, 16))
    lstm, head = nn.LSTM(80, width, 3, bidirectional=True), nn.Linear(2 * width, 64)
    sound, text = s.randn(frames, batch, 80), 1 + s.randint(63, batch, frames // 5)
    lengths = (frames,) * batch, (frames // 5,) * batch
    model = nn.ModuleList([lstm, head]).to(s.device)
    return training(s, model, lambda: F.ctc_loss(head(lstm(sound)[0]).log_softmax(-1), text, *lengths), amp=False)


GROUPS = {
    "further": [vit_train, bart_train, vgg_train, mobilenet_train, t5_train, convnext_train],
    "with-eager-ops": [speech_train],
}
WORKLOADS = {workload.__name__: workload for group in GROUPS.values() for workload in group}
