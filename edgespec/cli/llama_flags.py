"""What becomes of each flag of llama-cli and llama-server that edgespec has no option for. See its common/arg.cpp.

Some are of its earlier versions, since people copy command lines from old pages.
"""


def flags_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


def each(table: dict[str, str]) -> dict[str, str]:
    """A key may hold several flags."""
    return {flag: value for flags, value in table.items() for flag in flags_in(flags)}


# Other names of our options.
RENAMED = each(
    {
        "--usage": "--help",
        "--log-verbose": "--verbose",
        "-r --reverse-prompt": "--stop",
        "-no-cnv --no-conversation": "--raw",
        "-md --model-draft --spec-draft-model": "--draft",
        "--gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl": "--draft-gpu-layers",
        "-mm": "--mmproj",
        "--no-mmproj-auto": "--no-mmproj",
        "-cram": "--cache-ram",
        "-to --timeout": "--client-timeout",
        "--kv-unified-per-slot": "--ctx-size",
    }
)
# Each of these says where the model is.
SOURCES = each({"-m --model -mu --model-url": "name", "-hf -hfr --hf-repo": "repository", "-hff --hf-file": "file"})
DRAFT_REPOSITORY = "-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"
CACHE_TYPES = each({"-ctk --cache-type-k": "keys", "-ctv --cache-type-v": "values", "--cache-type": "both"})
ESCAPE = "-e", "--escape"

# They ask for what edgespec does anyway, and take no value.
DONE_ANYWAY = flags_in("""
    --jinja --no-mmap --no-escape --no-display-prompt -st --single-turn --no-context-shift --show-timings
    --mmproj-auto --no-mmproj-offload --no-skip-chat-parsing --spec-default
    -cb --cont-batching --cache-prompt --metrics --no-slots --no-ui --no-webui -no-ag --no-agent
""")
# They are about speed, memory or the log, and cannot change a reply beyond rounding. A notice names them.
WITHOUT_EFFECT = flags_in("""
    --mlock --swa-full -kvu --kv-unified -no-kvu --no-kv-unified -kvo --kv-offload -nkvo --no-kv-offload
    --repack -nr --no-repack --no-host --op-offload --no-op-offload -cmoe --cpu-moe -cmoed --cpu-moe-draft
    --warmup --no-warmup --check-tensors -bs --backend-sampling -nocb --no-cont-batching --spec-draft-cpu-moe
    --cache-idle-slots --no-cache-idle-slots --slots --props --ui --webui --mmproj-offload
    -cnv --conversation -i --interactive -if --interactive-first -mli --multiline-input --simple-io
    --perf --no-perf --no-show-timings --verbose-prompt --display-prompt
    --log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
""")
WITHOUT_EFFECT_OF_A_VALUE = flags_in("""
    -b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http -np --parallel -a --alias
    -C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict --cpu-strict-batch
    --prio --prio-batch --poll --poll-batch --numa -lm --load-mode -lzm --lazy-mode
    -dev --device -sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor
    -mmdev --mmproj-device --mtmd-batch-max-tokens
    -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn -fit --fit -fitt --fit-target -fitc --fit-ctx
    --keep -dt --defrag-thold -cram --cache-ram --cache-reuse -sps --slot-prompt-similarity
    -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step --sleep-idle-seconds --sse-ping-interval
    --spec-type --spec-draft-n-max --draft-max --draft-n --spec-draft-n-min --draft-min --draft-n-min
    --spec-draft-p-min --draft-p-min --spec-draft-p-split --draft-p-split -cd --ctx-size-draft
    -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch
    -devd --device-draft --spec-draft-device -otd --override-tensor-draft -ncmoed --n-cpu-moe-draft
    --spec-draft-override-tensor --spec-draft-n-cpu-moe --spec-draft-ncmoe --moe-cache-mib --moe-cache-cpu-share
    -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v
    -lcs --lookup-cache-static -lcd --lookup-cache-dynamic --spec-draft-n-ubatch --spec-draft-sampling
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-size-n --spec-ngram-size-m
    --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-min-hits
    --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits
    --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits
    --mirostat-lr --mirostat-ent --dynatemp-exp --adaptive-decay --tags -lv --verbosity --log-verbosity
""")
# Likewise. They used to take no value, and now take one of SWITCH_WORDS.
WITHOUT_EFFECT_OF_A_SWITCH = "-fa", "--flash-attn", "-co", "--color", "--log-colors"
SWITCH_WORDS = each({"on enabled true 1": "on", "off disabled false 0": "off", "auto -1": "auto"})
# The values for which such a flag does have an option of ours.
WITH_AN_EQUIVALENT = {
    **{(flag, mode): ("--mmap", None) for flag in ("-lm", "--load-mode") for mode in ("mmap", "mmap+mlock")},
    **{(flag, "none"): ("--gpu-layers", "0") for flag in ("-dev", "--device")},
    ("--spec-type", "none"): ("--spec", "off"),
}

# They are refused, except with the value that switches them off.
OFF_AT = {"--mirostat": 0, "--dynatemp-range": 0, "--adaptive-target": -1, "--rope-scale": 1, "--rope-freq-scale": 1}
REMEDIES = each(
    {
        "--mirostat --dynatemp-range --adaptive-target": "Use --temp with --min-p or --top-n-sigma.",
        "--sampler-seq --sampling-seq": "Give their names with --samplers.",
        """--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor
        --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast -gan --grp-attn-n -gaw --grp-attn-w --override-kv""": (
            "The file's own settings are used. Leave it out, or take a file that has the ones you want."
        ),
        "--context-shift": "A reply ends with the context, and the chat drops its oldest turns. Raise --ctx-size.",
        "--no-jinja": "Every chat template is run as Jinja. For another one, give --chat-template-file.",
        "--in-prefix --in-suffix --in-prefix-bos": "Put that text in a template, and give --chat-template-file.",
        "--skip-chat-parsing": "--reasoning-format none leaves the reasoning in the answer.",
        "--reasoning-preserve --no-reasoning-preserve": "Set the template's variable with --chat-template-kwargs.",
        "--reasoning-budget-message": "Leave it out: the closing mark alone ends the reasoning.",
        "--prefill-assistant --no-prefill-assistant": "Set continue_final_message in each request.",
        "--no-cache-prompt": 'Set "cache_prompt" to false in each request.',
        "-sp --special": "--json gives the ids of all tokens.",
        "--prompt-cache --prompt-cache-all --prompt-cache-ro --slot-save-path": "Use --cache-dir DIR.",
        "-bf --binary-file": "Give a text file with -f.",
        "-o --output --output-file": "Send the answer to a file with > FILE.",
        "--log-file": "Send the log to a file with 2> FILE.",
        "-hft --hf-token": "Put the token in the environment, as HF_TOKEN.",
        "-dr --docker-repo": "Give a GGUF file, or a repository with -hf.",
        """--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default --fim-qwen-7b-spec
        --fim-qwen-14b-spec --gpt-oss-20b-default --gpt-oss-120b-default""": "Name the model with -hf OWNER/REPO.",
        "--version": "`edgespec --version` shows it.",
        "--completion-bash": "`edgespec completion bash` prints the script.",
        "-cl --cache-list": "`edgespec list` shows the models.",
        "--list-devices": "`edgespec doctor` shows them.",
        "--control-vector --control-vector-scaled --control-vector-layer-range": "Leave it out, or use --lora.",
        "--audio --video": "edgespec reads only text and images. Leave it out.",
        "--image": "Send the image in a request, or give it to `edgespec run`.",
        "-mmu --mmproj-url": "Give a file with --mmproj, or a repository with -hf, which brings its projector.",
        "--image-min-tokens": "The projector's own least size is used. Scale a small image up yourself.",
        "--media-path --media-allow-private-urls": "A request must hold its images, as data URLs. Leave it out.",
        "--embedding --embeddings --rerank --reranking --pooling": "Use `edgespec embed` or `edgespec serve`.",
        "--api-key-file": "Put one key in the environment, as EDGESPEC_API_KEY.",
        "--ssl-key-file --ssl-cert-file --api-prefix --path": "Put a reverse proxy in front of the server.",
        "--cors-origins --cors-methods --cors-headers --cors-credentials": "Give each origin with --allow-origin.",
        "--models-dir --models-preset --models-max": "`edgespec serve` without a model offers all, within --memory.",
        "--lora-init-without-apply": "Adapters cannot be switched later. Leave out those that you do not want.",
    }
)
