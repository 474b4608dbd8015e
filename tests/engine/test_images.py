"""Tiny models that see: agreement with llama.cpp, the same text whatever else happens, and caches that know images."""

import ctypes
import io
import itertools
import shutil
import threading
from contextlib import ExitStack

import llama_cpp
import numpy as np
import PIL.Image
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, PLAIN, OpenEngine, ask, logit_error
from llama_cpp import mtmd_cpp as mtmd
from pictures import file_of, plain, quarters
from tiny_heads import write_block_head
from tiny_vision import VISION, write_pair, write_projector, write_text_model

from edgespec import EdgespecError, Image, Message, PromptTooLongError, Sampling, SettingsError, Speculation
from edgespec.engine import idle_prefill, scheduler
from edgespec.engine.caching import prefix_files
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.next_turn import NextTurn
from edgespec.engine.stream import Multiplexer
from edgespec.llama import libmtmd
from edgespec.llama.vision import layout
from edgespec.llama.vision.encoder import Encoding
from edgespec.machine import memory
from edgespec.tiles import Tile, last_cut, piece_length, tile_of

FAMILIES = [family for family in VISION if family != "qwen3.5-mtp"]
GREEDY = Sampling(temperature=0, max_tokens=12, logprobs=3, ignore_eos=True)
SEEDED = Sampling(seed=3, max_tokens=12, logprobs=3, ignore_eos=True, repeat_penalty=1.2, dry_multiplier=0.5)
LONG = {"settings": {"clip.vision.image_max_pixels": 300 * 16**2}}  # for Qwen: an image then takes several passes


def noise(seed, size=(160, 96)):
    return Image(file_of(PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))))


FIRST, SECOND, TALL = noise(1), noise(2), noise(3, (208, 320))


def about(*parts):
    return [Message.from_parts("user", parts)]


def numbers(reply):
    """Equal only if every logit that it shows has the same bits."""
    return [(entry.token, entry.logprob, [other.logprob for other in entry.top]) for entry in reply.logprobs]


def fresh(engine, messages, sampling=GREEDY):
    engine.forget()
    return numbers(engine.chat(messages, sampling, PLAIN))


def write_files(folder, family, **options):
    model, projector = write_pair(folder, family, **options)
    return model, write_projector(projector, family, **LONG) if family.startswith("qwen") else projector


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {family: write_files(tmp_path_factory.mktemp("vision"), family) for family in VISION}


@pytest.fixture(scope="module")
def shared(files, kernels):
    """An engine for each family, with an empty cache."""
    with ExitStack() as stack:
        engines = {}

        def engine_of(family):
            if family not in engines:
                opened = OpenEngine(files[family][0], always_plans=True, context_size=1024, parallel=4)
                engines[family] = stack.enter_context(opened)
            engines[family].forget()
            return engines[family]

        yield engine_of


def by_llama_cpp(model_file, projector_file, text, images):
    """The prompt's length and last logits, by libmtmd's own helper on a context with llama.cpp's defaults."""
    with ExitStack() as stack:
        model = llama_cpp.llama_model_load_from_file(bytes(model_file), llama_cpp.llama_model_default_params())
        stack.callback(llama_cpp.llama_model_free, model)
        params, eye_params = llama_cpp.llama_context_default_params(), mtmd.mtmd_context_params_default()
        params.n_ctx, params.n_threads, params.n_threads_batch = 1024, 1, 1
        eye_params.n_threads, eye_params.warmup, eye_params.use_gpu = 1, False, False
        stack.callback(llama_cpp.llama_free, context := llama_cpp.llama_init_from_model(model, params))
        stack.callback(mtmd.mtmd_free, eye := mtmd.mtmd_init_from_file(bytes(projector_file), model, eye_params))
        bitmaps = (ctypes.c_void_p * len(images))()
        for index, pixels in enumerate(np.array(PIL.Image.open(io.BytesIO(image.data))) for image in images):
            data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
            bitmaps[index] = mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data)
            stack.callback(mtmd.mtmd_bitmap_free, bitmaps[index])
        stack.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
        given = mtmd.mtmd_input_text(text.encode(), len(text.encode()), True, True)
        assert not mtmd.mtmd_tokenize(eye, chunks, given, bitmaps, len(images))
        assert not mtmd.mtmd_helper_eval_chunks(eye, context, chunks, 0, 0, 512, True, llama_cpp.llama_pos())
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        logits = np.array(llama_cpp.llama_get_logits_ith(context, -1)[:size], np.float32)
        return mtmd.mtmd_helper_get_n_tokens(chunks), logits[None]


def last_logits(engine, messages):
    engine.forget()
    prompt, slot = engine.prepare(messages), engine.models.target.slots[0]
    slot.show(prompt.media)
    return slot.feed(list(prompt.tokens), 1).copy()


@pytest.mark.parametrize("choice", ["auto", "stock"])
@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_are_those_of_llama_cpp(tmp_path, engine, family, choice):
    """With weights of floats, so that little rounding could hide a wrong position or mask."""
    pair = write_files(tmp_path, family, kind=Kind.F32)
    ours = engine(pair[0], kernels=choice, context_size=1024, parallel=1)
    messages = about("Is", TALL, "the same as", FIRST, "or not?")
    text = ours.core.render(messages, ours.prepare(messages).options)
    length, expected = by_llama_cpp(*pair, text, [TALL, FIRST])
    assert len(ours.encode(messages)) == length
    error = logit_error(last_logits(ours, messages), expected)
    wrong = logit_error(last_logits(ours, about("Is", TALL, "the same as", SECOND, "or not?")), expected)
    assert error < 0.003 and wrong > 0.03


@pytest.mark.parametrize("family", VISION)
def test_guesses_and_company_leave_its_text_alone(shared, family):
    engine = shared(family)
    chats = [about(FIRST, "One?"), about("Two:", TALL, FIRST, "?"), about("No image."), about(SECOND, "One?")]
    for sampling in (GREEDY, SEEDED):
        expected = [fresh(engine, chat, sampling) for chat in chats]
        engine.forget()
        ways = [AUTO, Speculation(methods=("lookup", "lookahead"))] if sampling is GREEDY else [AUTO]
        for way in ways:
            replies = engine.chat(chats, sampling, way)
            assert list(map(numbers, replies)) == expected
            assert all(reply.stats.batch_invariant for reply in replies) and sum(r.stats.drafted for r in replies)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_gets_the_text_alone(tmp_path, files, engine, kernels, family):
    """The target's own text model drafts, so some guesses are right, and the image makes others wrong."""
    draft = shutil.copy(files[family][0], tmp_path / "blind.gguf")
    loaded, chat = engine(files[family][0], draft, always_plans=True, context_size=1024), about(FIRST, "Say. " * 40)
    expected, sampling = None, Sampling(temperature=0.3, seed=1, max_tokens=40, logprobs=3, ignore_eos=True)
    for way in (PLAIN, AUTO, Speculation(draft_length=4)):
        loaded.forget()
        reply = loaded.chat(chat, sampling, way)
        assert numbers(reply) == (expected := expected or numbers(reply))
    assert 0 < reply.stats.accepted < reply.stats.drafted
    text = list(loaded.prepare(chat).text_tokens)
    assert any(slot.tokens[: len(text)] == text for slot in loaded.models.draft.slots)


def test_a_head_reads_the_states_of_an_image_but_not_the_first_layers_with_deepstack(tmp_path, files, engine, kernels):
    target, padding, chat = files["qwen3vl"][0], len(VISION["qwen3vl"].controls), about(FIRST, "What?")
    loaded = engine(target, write_block_head(tmp_path / "head.gguf", taps=(2, 1), padding=padding), context_size=256)
    reply = loaded.chat(chat, GREEDY, Speculation(draft_length=4))
    assert reply.stats.drafted and numbers(reply) == fresh(loaded, chat)
    with pytest.raises(EdgespecError, match="the target shows 1 to"):
        engine(target, write_block_head(tmp_path / "first.gguf", taps=(1, 0), padding=padding))


def test_a_draft_of_another_vocabulary_and_a_function_get_the_text_alone(files, real, engine, kernels):
    loaded, seen = engine(files["qwen3vl"][0], real("135m"), context_size=256), []
    chat, way = about(FIRST, "What?"), Speculation(draft_length=2, drafter=seen.append)
    reply = loaded.chat(chat, GREEDY, way)
    assert numbers(reply) == fresh(loaded, chat) and reply.stats.drafted and min(map(min, seen)) >= 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_question_neither_encodes_nor_reads_the_image_again(shared, family):
    engine = shared(family)
    chats = [about(TALL, "What is it? " * 9), about(TALL, "Why? " * 9), about("Before:", TALL, "And after.")]
    expected, encoder = [fresh(engine, chat) for chat in chats], engine.models.target.images
    engine.forget()
    first, encoded = engine.chat(chats[0], GREEDY), encoder.tiles_encoded
    second, third = (engine.chat(chat, GREEDY) for chat in chats[1:])
    assert list(map(numbers, (first, second, third))) == expected and encoder.tiles_encoded == encoded
    image = engine.prepare(chats[1]).media[0]
    assert second.stats.prompt_tokens_read <= second.prompt_tokens - image.end + 8
    assert third.stats.prompt_tokens_read > image.end - image.start


@pytest.mark.parametrize("family", FAMILIES)
def test_two_images_with_one_question_share_no_cell(shared, family):
    engine = shared(family)
    pixels = np.array(PIL.Image.open(io.BytesIO(FIRST.data)))
    pixels[-1, -1] ^= 128
    chats = [about(image, "What?") for image in (FIRST, SECOND, Image(PIL.Image.fromarray(pixels)))]
    expected, start = (
        [fresh(engine, chat) for chat in chats],
        engine.encode(chats[0]).index(min(engine.encode(chats[0]))),
    )
    assert expected[0] != expected[1]
    for at_once in (True, False):
        engine.forget()
        replies = engine.chat(chats, GREEDY) if at_once else [engine.chat(chat, GREEDY) for chat in chats]
        assert list(map(numbers, replies)) == expected
        cells = [
            {cell for cell, token in zip(slot.cells, slot.tokens, strict=True) if token < 0}
            for slot in engine.models.target.slots
        ]
        assert not any(one & other for one, other in itertools.combinations(cells, 2))
        assert all(reply.prompt_tokens - reply.stats.prompt_tokens_read <= start for reply in replies)


def test_the_same_pixels_in_another_file_are_the_same_image(shared):
    engine, picture = shared("qwen3vl"), quarters((128, 128))
    engine.chat(about(Image(file_of(picture, "PNG")), "What?"), GREEDY)
    assert engine.chat(about(Image(file_of(picture, "BMP")), "What?"), GREEDY).stats.prompt_tokens_read == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_disk_cache_knows_an_image_and_its_projector(tmp_path, files, kernels, family):
    def chat_about(image):
        return about("Look. " * 40, image, "What is it? " * 9)

    def after_restart(image, **loading):
        with OpenEngine(files[family][0], context_size=1024, **{"cache_dir": tmp_path / "cache"} | loading) as engine:
            reply = engine.chat(chat_about(image), GREEDY)
            cached = reply.prompt_tokens - reply.stats.prompt_tokens_read
            is_image_cached = min(engine.encode(chat_about(image))[:cached], default=0) < 0
            return numbers(reply), is_image_cached, engine.models.target.images.tiles_encoded

    first, *_ = after_restart(FIRST)
    assert after_restart(FIRST) == (first, True, 0)
    assert after_restart(SECOND)[:2] == (after_restart(SECOND, cache_dir=None)[0], False)
    other = write_projector(tmp_path / "other.gguf", family, seed=1, **LONG if family.startswith("qwen") else {})
    assert not after_restart(SECOND, mmproj=other)[1]
    versions = {prefix_files.HEADER.unpack_from(path.read_bytes())[1] for path in (tmp_path / "cache").iterdir()}
    assert prefix_files.WITH_IMAGES in versions


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_that_stops_inside_an_image_leaves_a_sound_cache(shared, family):
    engine, chat = shared(family), about("Here:", TALL, "What?")
    expected, other = fresh(engine, chat), fresh(engine, about("Here:", FIRST, "What?"))
    for steps in range(1, 6):
        engine.forget()
        with Multiplexer() as reader:
            reader.add(engine.stream(chat, GREEDY), None)
            for _ in range(steps):
                list(reader.step())
        replies = engine.chat([chat, about("Here:", FIRST, "What?")][:: (-1) ** steps], GREEDY)
        assert list(map(numbers, replies)) == [expected, other][:: (-1) ** steps]


@pytest.mark.parametrize("family", ["qwen3vl", "gemma3"])
def test_requests_that_run_out_of_cells_keep_their_texts(files, engine, kernels, monkeypatch, family):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.CELLS_PER_REQUEST", 0)
    small = engine(files[family][0], context_size=640, parallel=2)
    chats = [about(image, "?") for image in (TALL, noise(4, TALL.size))]
    sampling = Sampling(temperature=0, max_tokens=70, logprobs=1, ignore_eos=True)
    expected = [fresh(small, chat, sampling) for chat in chats]
    small.forget()
    assert list(map(numbers, small.chat(chats, sampling))) == expected and small.core.activity().preemptions


def test_others_decode_while_an_image_is_encoded_and_a_cancelled_one_stops(shared, monkeypatch):
    monkeypatch.setattr(scheduler, "PAUSE", 1e-9)  # a layer for each step
    engine = shared("gemma3")
    encoder, talk = engine.models.target.images, engine.stream(about("Talk."), GREEDY, PLAIN)
    before, seeing = encoder.tiles_encoded, engine.stream(about(FIRST, "What?"), GREEDY)
    with Multiplexer() as reader:
        reader.add(talk, None)
        reader.add(seeing, None)
        while not encoder._job:
            list(reader.step())
        written = len(talk.reply.tokens)
        list(reader.step())
        assert len(talk.reply.tokens) == written + 1 and encoder.tiles_encoded == before
        seeing.cancel()
        list(reader.step())
    assert encoder.tiles_encoded == before and "encoder" not in [thread.name for thread in threading.enumerate()]


def test_stopping_waits_for_the_encoder_even_if_ctrl_c_has_spoiled_a_join(shared, monkeypatch):
    """After such a join, Python returns from any other at once."""
    engine = shared("gemma3")
    encoding = Encoding(engine.models.target.images.projector, engine.prepare(about(FIRST, "What?")).media, 0)
    encoding.advance(1e-9)
    assert not encoding.is_over
    with monkeypatch.context() as patch:
        patch.setattr(encoding._thread, "join", lambda: None)
        encoding.stop()
    was_over = encoding.is_over
    encoding.stop()
    assert was_over


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("steps", [2, 4, 200])
def test_an_expected_image_is_read_while_idle_and_gives_way_to_another(shared, monkeypatch, family, steps):
    monkeypatch.setattr(idle_prefill, "ENCODING_SECONDS", 1e-9)
    engine = shared(family)
    expected, encoder = (
        {image: fresh(engine, about(image, "What?")) for image in (TALL, FIRST)},
        engine.models.target.images,
    )
    for image in (TALL, FIRST):
        engine.forget()
        turn = NextTurn(lambda text: engine.prepare(about(TALL, text)), list, PLAIN, is_only_client=True)
        engine.core.idle_prefill.expect(turn)
        for _ in range(steps):
            engine.core.idle_prefill.step()
        before, reply = encoder.tiles_encoded, engine.chat(about(image, "What?"), GREEDY)
        tiles = {tile_of(token)[0] for token in engine.encode(about(image, "What?")) if token < 0}
        assert numbers(reply) == expected[image] and encoder.tiles_encoded - before <= len(tiles)
        if steps == 200 and image is TALL:
            assert encoder.tiles_encoded == before and reply.stats.prompt_tokens_read < 32


def test_a_salt_has_its_own_encoded_images(shared):
    engine = shared("qwen3vl")
    prompt, encoder, counts = engine.prepare(about(FIRST, "What?")), engine.models.target.images, []
    for more in ({}, {"cache_salt": "other"}, {"reuses_cache": False}, {}):
        before = encoder.tiles_encoded
        list(engine.core.submit(EngineRequest(prompt, GREEDY, **more)))
        counts.append(encoder.tiles_encoded - before)
    assert counts == [1, 1, 1, 0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(1, 1), (120, 1), (5, 500), (1500, 1499)])
def test_any_shape_is_read(shared, family, size):
    assert ask(shared(family), about(Image(plain("red", size)), "?"), max_tokens=1, ignore_eos=True).tokens


def test_what_cannot_be_seen_is_refused(tmp_path, files, shared, engine, monkeypatch):
    seeing, chat = shared("gemma3"), about(FIRST, "What?")
    with pytest.raises(EdgespecError, match="at most 200 times"):
        seeing.chat(about(Image(plain("red", (402, 2))), "?"))
    with pytest.raises(EdgespecError, match="limit is 256"):
        seeing.chat(about(*[FIRST] * (layout.MAX_IMAGES + 1), "?"))
    with pytest.raises(PromptTooLongError, match="first images take"):
        seeing.chat(about(*[FIRST] * 5, Image(SECOND.data[:200]), "?"))  # the cut-off one is never decoded
    with pytest.raises(PromptTooLongError, match="of them for images"):
        seeing.chat(about(*[FIRST] * 4, "?"))
    with pytest.raises(SettingsError, match="stand for an image"):
        seeing.generate(list(seeing.encode(chat)))
    blind = engine(write_text_model(tmp_path / "blind.gguf", "gemma3"))
    for given in (chat, seeing.prepare(chat)):
        with pytest.raises(EdgespecError, match=r"blind\.gguf cannot see images\. No vision projector"):
            blind.stream(given)
    with pytest.raises(EdgespecError, match="loaded without a projector"):
        engine(files["gemma3"][0], mmproj=None).chat(chat)
    for model in (files["gemma3"][0], blind.model):
        with pytest.raises(SettingsError, match="image_max_tokens"):
            engine(model, image_max_tokens=64)


def test_a_prompt_of_another_engine_is_laid_out_again(files, shared, engine):
    chat, fewer = about(TALL, "What?"), engine(files["qwen3vl"][0], image_max_tokens=16)
    prompt = shared("qwen3vl").prepare(chat)
    assert sum(token < 0 for token in fewer.encode(prompt)) <= 16 < sum(token < 0 for token in prompt.tokens)
    assert numbers(fewer.generate(prompt, GREEDY)) == fresh(fewer, chat)


@pytest.mark.parametrize("cause", ["libmtmd", "Memory", "Cannot load"])
def test_a_projector_that_was_only_found_never_stops_a_model(tmp_path, engine, notices, monkeypatch, cause):
    model, projector = write_pair(tmp_path, "gemma3")
    if cause == "libmtmd":
        monkeypatch.setattr(libmtmd, "is_built", lambda: False)
    elif cause == "Memory":
        monkeypatch.setattr("edgespec.engine.loading.memory_plan.ENCODER_SHARE", memory.available())
    else:
        write_projector(projector, "gemma3", settings={"clip.vision.block_count": 3})
    loaded = engine(model)
    assert ask(loaded, "Hello", max_tokens=2, ignore_eos=True).tokens and any(cause in notice for notice in notices)
    with pytest.raises(EdgespecError, match=f"cannot see images.*{cause}"):
        loaded.chat(about(FIRST, "What?"))
    with pytest.raises(EdgespecError, match=f"(?i){cause}"):
        engine(model, mmproj=projector)


def test_tokens_spell_their_tile():
    grid, rows = Tile(2**128 - 1, 3, 6, 3, False), Tile(1, 0, 4, 4, False)
    tokens = [7, *grid.tokens, *rows.tokens, *rows._replace(is_whole=True).tokens, 8]
    assert list(map(tile_of, grid.tokens)) == [(grid, index) for index in range(6)]
    cuts = [last_cut(tokens, length) for length in range(len(tokens) + 1)]
    assert cuts == [0, 1, 1, 1, 1, 1, 1, 7, 8, 9, 10, 11, 11, 11, 11, 15, 16]
    assert [piece_length(tokens, start, 3) for start in (0, 1, 5, 7, 11)] == [1, 3, 2, 3, 4]
