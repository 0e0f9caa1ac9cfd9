"""Tiny random configurations of other people's architectures, each with a batch and a loss."""

import functools

import timm
import torch
import torchvision
import transformers
from models import Task
from reference import forward
from torch import nn
from torch.nn import functional
from torchvision.models import detection

ROWS, WORDS, LENGTH = 6, 64, 10

_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, **_TOKENS, "num_key_value_heads": 2, "head_dim": 8}
_BOTH_WAYS = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "d_model": 32,
}
_T5 = {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_PATCHES = {key: _SIZES[key] for key in list(_SIZES)[1:5]} | {"image_size": 32, "patch_size": 8}
_WAVES = {
    **_PATCHES,
    "vocab_size": WORDS,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def own_loss(outputs, _):
    return outputs.loss


def text(length=LENGTH):
    mask = (torch.arange(length) < torch.tensor([10, 4, 7, 9, 5, 10]).unsqueeze(1)).long()
    return {"input_ids": torch.randint(3, WORDS, (ROWS, length)) * mask, "attention_mask": mask}


def counted(inputs):
    return inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def pictures(side=32):
    return torch.randn(ROWS, 3, side, side)


def classes(*shape):
    return torch.randint(2, (ROWS, *shape))


def boxes():
    corners = [torch.rand(1 + row % 3, 2) * 0.4 + 0.1 for row in range(ROWS)]
    return [torch.cat([corner, corner + 0.3], 1) for corner in corners]


def hub(task, kind, **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModel{task}").from_config(config).train()


def causal(kind, sizes=_DECODER, **options):
    inputs = text()
    model = hub("ForCausalLM", kind, **sizes | options)
    return Task(model, inputs | {"labels": counted(inputs)}, None, own_loss)


def encoder(kind, task="ForSequenceClassification", **options):
    inputs = text()
    labels = {
        "ForSequenceClassification": {"labels": classes()},
        "ForMaskedLM": {"labels": counted(inputs)},
        "ForTokenClassification": {"labels": counted(inputs).clamp(max=1)},
        "ForQuestionAnswering": {"start_positions": classes(), "end_positions": classes() + 2},
        "ForPreTraining": {"labels": counted(inputs), "next_sentence_label": classes()},
    }
    return Task(hub(task, kind, **_SIZES | options), inputs | labels[task], None, own_loss)


def translator(kind, sizes=_BOTH_WAYS, **options):
    options = {"vocab_size": WORDS, **sizes, **_TOKENS, "decoder_start_token_id": 1, **options}
    inputs = text() | {"labels": counted(text(8))}
    return Task(hub("ForSeq2SeqLM", kind, **options), inputs, None, own_loss)


def whisper():
    options = {**_BOTH_WAYS, **_TOKENS, "decoder_start_token_id": 1, "vocab_size": WORDS}
    model = hub("ForSpeechSeq2Seq", "whisper", **options, num_mel_bins=8, max_source_positions=12)
    inputs = {"input_features": torch.randn(ROWS, 8, 24), "labels": counted(text(8))}
    return Task(model, inputs, None, own_loss)


def speech(kind, **options):
    inputs = {"input_values": torch.randn(ROWS, 400), "labels": counted(text(6))}
    return Task(hub("ForCTC", kind, **_WAVES | options), inputs, None, own_loss)


def classifier(kind, sizes=_PATCHES, **options):
    model = hub("ForImageClassification", kind, **sizes | options)
    return Task(model, {"pixel_values": pictures(), "labels": classes()}, None, own_loss)


def segformer():
    stages = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    options = {**stages, "num_encoder_blocks": 2, "decoder_hidden_size": 8}
    inputs = {"pixel_values": pictures(), "labels": classes(32, 32)}
    return Task(hub("ForSemanticSegmentation", "segformer", **options), inputs, None, own_loss)


def contrastive(outputs, _):
    logits = 10 * outputs.text_embeds @ outputs.image_embeds.T
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def clip(kind, loss_fn):
    model = hub("", kind, text_config=_SIZES | _TOKENS, vision_config=_PATCHES)
    inputs = text() | {"pixel_values": pictures(), "return_loss": loss_fn is own_loss}
    return Task(model, inputs, None, loss_fn)


def hub_detector(kind, **options):
    labels = [{"boxes": b * 0.9, "class_labels": torch.ones(len(b)).long()} for b in boxes()]
    inputs = {"pixel_values": pictures(), "labels": labels}
    return Task(hub("ForObjectDetection", kind, **options), inputs, None, own_loss)


def detr():
    backbone = transformers.ResNetConfig(**_RESNET, out_features=["stage2"])
    layers = {"encoder_layers": 1, "decoder_layers": 1}
    return hub_detector("detr", **_BOTH_WAYS | layers, backbone_config=backbone, num_queries=5)


def detector(kind, **options):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 2, 2))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    key = "rpn_anchor_generator" if kind is detection.FasterRCNN else "anchor_generator"
    model = kind(backbone, num_classes=2, min_size=32, max_size=48, **{key: anchors}, **options)
    images = [torch.rand(3, 32, 32 + 2 * row) for row in range(ROWS)]
    targets = [{"boxes": 30 * b, "labels": torch.ones(len(b)).long()} for b in boxes()]
    return Task(model, (images, targets), None, lambda losses, _: sum(losses.values()))


def faster_rcnn():
    pool = torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2)
    head = detection.faster_rcnn.TwoMLPHead(32 * 4, 1024)
    return detector(detection.FasterRCNN, box_roi_pool=pool, box_head=head)


def from_timm(name, side=32, **options):
    return Task(timm.create_model(name, num_classes=2, **options), pictures(side), classes())


def from_torchvision(name, **options):
    model = torchvision.models.get_model(name, num_classes=2, **options)
    return Task(model, pictures(), classes())


def video():
    parts = torchvision.models.video.resnet
    model = parts.VideoResNet(
        parts.BasicBlock, [parts.Conv2Plus1D] * 4, [1] * 4, parts.BasicStem, 2
    )
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 2)
    return Task(model, torch.randn(ROWS, 3, 2, 16, 16), classes())


def lraspp():
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=2
    )
    loss_fn = lambda outputs, y: functional.cross_entropy(outputs["out"], y)  # noqa: E731
    return Task(model, pictures(), classes(32, 32), loss_fn)


_of = functools.partial
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_STATES = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
_TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2}
ZOO = {
    "GPT-2": _of(causal, "gpt2", _SIZES | _TOKENS),
    "GPT-NeoX": _of(causal, "gpt_neox", _SIZES),
    "OPT": _of(causal, "opt", _SIZES, ffn_dim=48, word_embed_proj_dim=32, layerdrop=0.1),
    "BLOOM": _of(causal, "bloom", _SIZES),
    "Falcon": _of(causal, "falcon", _SIZES),
    "Llama": _of(causal, "llama"),
    "Mistral": _of(causal, "mistral", sliding_window=4),
    "Qwen3": _of(causal, "qwen3"),
    "Gemma 2": _of(causal, "gemma2", sliding_window=4),
    "Phi-3": _of(causal, "phi3"),
    "Mixtral": _of(causal, "mixtral", **_EXPERTS),
    "Mixtral with its balance loss": _of(causal, "mixtral", **_EXPERTS, output_router_logits=True),
    "Qwen3-MoE": _of(
        causal, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "Mamba": _of(causal, "mamba", _STATES),
    "Mamba-2": _of(causal, "mamba2", _STATES, num_heads=8, head_dim=8, n_groups=1, chunk_size=4),
    "RWKV": _of(causal, "rwkv", _SIZES),
    "BERT": _of(encoder, "bert", "ForMaskedLM"),
    "BERT with two pretraining losses": _of(encoder, "bert", "ForPreTraining"),
    "RoBERTa": _of(encoder, "roberta", "ForTokenClassification", pad_token_id=0),
    "DistilBERT": _of(encoder, "distilbert", "ForQuestionAnswering", hidden_dim=48),
    "ALBERT": _of(encoder, "albert", embedding_size=16),
    "DeBERTa-v2": _of(encoder, "deberta-v2", pooler_hidden_size=32, relative_attention=True),
    "ModernBERT": _of(encoder, "modernbert", **_TOKENS, cls_token_id=1, sep_token_id=2),
    "T5": _of(translator, "t5", _T5),
    "BART": _of(translator, "bart", encoder_layerdrop=0.1, decoder_layerdrop=0.1),
    "Marian": _of(translator, "marian"),
    "Switch Transformers": _of(
        translator,
        "switch_transformers",
        _T5,
        num_decoder_layers=2,
        num_experts=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    "Whisper": whisper,
    "wav2vec 2.0": _of(speech, "wav2vec2"),
    "HuBERT": _of(speech, "hubert", ctc_loss_reduction="mean"),
    "ViT": _of(classifier, "vit"),
    "DINOv2": _of(classifier, "dinov2"),
    "Swin": _of(
        classifier, "swin", {"depths": [2, 1], "num_heads": [1, 2]}, embed_dim=8, window_size=4
    ),
    "ResNet": _of(classifier, "resnet", _RESNET),
    "SegFormer": segformer,
    "CLIP with the loss in loss_fn": _of(clip, "clip", contrastive),
    "CLIP with its own loss": _of(clip, "clip", own_loss),
    "SigLIP with its own loss": _of(clip, "siglip", own_loss),
    "DETR": detr,
    "YOLOS": _of(hub_detector, "yolos", **_PATCHES | {"image_size": (32, 32)}),
    "ConvNeXt": _of(from_timm, "test_convnext", drop_path_rate=0.1),
    "EfficientNet": _of(from_timm, "test_efficientnet", drop_path_rate=0.1),
    "NFNet": _of(from_timm, "test_nfnet"),
    "MLP-Mixer": _of(lambda: Task(timm.models.MlpMixer(2, 32, 3, 8, 2, 16), pictures(), classes())),
    "EVA-02": _of(from_timm, "eva02_tiny_patch14_224", **_TINY_VIT, num_heads=2),
    "MobileNetV3": _of(from_torchvision, "mobilenet_v3_small", width_mult=0.25),
    "ShuffleNet": _of(from_torchvision, "shufflenet_v2_x0_5"),
    "R(2+1)D": video,
    "LR-ASPP": lraspp,
    "Faster R-CNN": faster_rcnn,
    "RetinaNet": _of(detector, detection.RetinaNet),
}


def build(name, steady=False):
    """As it comes, or `steady`: without randomness, and with BatchNorm on its statistics."""
    torch.manual_seed(0)
    task = ZOO[name]()
    if not steady:
        return task
    norms = [m for m in task.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:  # on their first statistics, the inputs would fade away in a deep model
        with torch.no_grad():
            forward(task.model, task.inputs)
    for norm in norms:
        norm.eval()
    for module in task.model.modules():
        for owner in filter(None, (module, getattr(module, "config", None))):
            for key, value in list(vars(owner).items()):
                is_rate = "drop" in key or "jitter" in key or key in ("p", "mask_time_prob")
                if is_rate and type(value) is float:
                    setattr(owner, key, 0.0)
    return task
