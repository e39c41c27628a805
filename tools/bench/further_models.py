"""Models of other families, which Bide has not been tuned on: run.py --module further_models"""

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


GROUPS = {"further": [vit_train, t5_train, convnext_train]}
WORKLOADS = {workload.__name__: workload for workload in GROUPS["further"]}
