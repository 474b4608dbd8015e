"""Whether a vision projector can serve a model, as far as their headers tell."""

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.purpose import IN_WORDS, purpose_of

WITH_M_ROPE = ("qwen2.5vl_merger", "qwen3vl_merger")  # types of projector


def check(model: Header, projector: Header) -> None:
    """For a projector that the user has named."""
    if reason := why_not(model, projector):
        raise EdgespecError(
            f"{projector.path} cannot be the vision projector of {model.path}: {reason}. "
            "Give the mmproj file that was published with this model."
        )


def can_see(projector: Header) -> bool:
    return projector.architecture == "clip" and projector.metadata("clip.has_vision_encoder") == "true"


def why_not(model: Header, projector: Header) -> str | None:
    if projector.architecture != "clip":
        return f"it is a {projector.architecture} file, and no projector"
    if not can_see(projector):
        return "it has no encoder for images"
    if (purpose := purpose_of(model)) != "generation":
        return f"that is {IN_WORDS[purpose]}, to which edgespec gives only text"
    width, widths = model.count("embedding_length"), widths_of(projector)
    if width not in widths:
        wanted = f"width {widths[0]}" if len(widths) == 1 else "another width"
        return f"it is for a model of {wanted}, and this one's is {width}"
    return family_mismatch(model, projector)


def widths_of(projector: Header) -> list[int]:
    """Those that its rows may have. Files from before 2025 give the encoder's own, so there the tensors must tell."""
    stated = projector.metadata("clip.vision.projection_dim") or ""
    if stated.isdecimal() and not is_from_an_old_script(projector):
        return [int(stated)]
    return [size for name, tensor in projector.tensors.items() if not name.startswith("v.") for size in tensor.shape]


def is_from_an_old_script(projector: Header) -> bool:
    """Its header then describes the encoder that the model was built on, such as CLIP, and not the model."""
    return projector.metadata("general.type") not in ("mmproj", "clip-vision")


def family_mismatch(model: Header, projector: Header) -> str | None:
    """Widths repeat: Gemma 3 4B, Qwen3 4B, Qwen3-VL 4B and Qwen3.5 4B all have 2,560."""
    kind = projector.metadata("clip.projector_type") or projector.metadata("clip.vision.projector_type") or ""
    architecture = model.architecture or ""
    if kind.startswith("gemma"):
        fits = architecture.startswith(kind[:6])  # with the generation's number
    elif kind in WITH_M_ROPE:
        fits = bool(model.integers("rope.dimension_sections"))
    else:
        fits = kind != "idefics3" or b"<fake_token_around_image>" in model.tokens
    if not fits:
        return f"it is of the type {kind}, which this {architecture} model was not made for"
    fed = sum(name.startswith("v.deepstack.") and name.endswith(".fc2.weight") for name in projector.tensors)
    if kind == "qwen3vl_merger" and fed != (taken := model.count("n_deepstack_layers")):
        return f"it feeds {fed} deepstack layers, and the model has {taken}"
    return None
