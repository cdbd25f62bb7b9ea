"""Other toolkits' weights, or their gradients, under Earful's names."""

import re

import torch

_LAYER = r"backbone.encoder.layers.\1"
_RENAMES = [
    (r"^(wav2vec2\.)", ""),
    (r"^encoder\.(transformer\.|(?=feature_projection))", lambda match: "encoder." if match[1] else ""),
    (r"^(mask_emb|masked_spec_embed|mask_generator.mask_embedding)$", "backbone.mask_vector"),
    (r"^feature_extractor\.conv_layers\.(\d)\.(0|conv)\.", r"backbone.frontend.blocks.\1.conv."),
    (r"^feature_extractor\.conv_layers\.(\d)\.(2|layer_norm)\.", r"backbone.frontend.blocks.\1.norm."),
    (r"^(feature_projection\.)?layer_norm\.", "backbone.norm."),
    (r"^(post_extract_proj|feature_projection\.projection)\.", "backbone.projection."),
    (r"^encoder\.(pos_conv\.0|pos_conv_embed\.conv)\.", "backbone.encoder.position."),
    (r"(weight_g|parametrizations\.weight\.original0)$", "magnitude"),
    (r"(weight_v|parametrizations\.weight\.original1)$", "direction"),
    (r"^encoder\.layer_norm\.", "backbone.encoder.norm."),
    (r"^encoder\.layers\.(\d+)\.(self_attn|attention)\.out_proj", _LAYER + ".attention_out"),
    (r"^encoder\.layers\.(\d+)\.(self_attn|attention)\.", _LAYER + "."),
    (r"^encoder\.layers\.(\d+)\.(self_attn_layer_norm|layer_norm)", _LAYER + ".attention_norm"),
    (r"^encoder\.layers\.(\d+)\.(fc1|feed_forward\.intermediate_dense)", _LAYER + ".expand"),
    (r"^encoder\.layers\.(\d+)\.(fc2|feed_forward\.output_dense)", _LAYER + ".contract"),
    (r"^encoder\.layers\.(\d+)\.final_layer_norm", _LAYER + ".feed_forward_norm"),
    (r"^encoder\.encoders\.(\d)\.(encoder\.)?", r"backbone.encoder.stacks.\1."),
    (r"bypass_scale$", "scale"),
    (r"downsample\.bias$", "downsample_logits"),
    (r"^quantizer\.(vars|codevectors)", "quantiser.codebook"),
    (r"^quantizer\.weight_proj", "quantiser.scorer"),
    (r"^project_q", "target_projection"),
    (r"^(label_embs_concat|logit_generator\.label_embeddings)", "head.embeddings"),
    (r"^(final_proj|project_hid|logit_generator\.final_proj)", "final"),
]


def translate(tensors, objective):
    own = objective.state_dict()
    final = next(
        name for name in ("context_projection", "head.projection", "head") if f"{name}.weight" in own
    )
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        renamed[re.sub("^final", final, name)] = tensor
    for name in [name for name in renamed if ".q_proj." in name]:
        parts = [renamed.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        renamed[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return {name: tensor.reshape(own[name].shape) for name, tensor in renamed.items()}
