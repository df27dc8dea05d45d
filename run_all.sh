#!/usr/bin/env bash
# Reproduce Mowst and DaGCN, from a fresh clone to runs/report.md and runs/figures/.
#
#   bash run_all.sh quick    A first look, in a few minutes: MLP, GCN, Mowst, Mowst* and DaGCN, shortened,
#                            on Cora, or Citeseer, or a built-in graph if neither can be had.
#   bash run_all.sh test     The tests. Further words go to pytest.
#   bash run_all.sh setup    Only install, the tools for testing included.
#   bash run_all.sh gpu      Does it all work on this GPU, and how fast? It downloads nothing.
#                            It takes --only WORD ..., --out DIR, and --device cpu for a small rehearsal.
#   bash run_all.sh          The full reproduction, which is these stages together, cheapest run first:
#
#   bash run_all.sh mowst    Does a weak expert help a strong one? Nine networks alone, then GCN and SAGE
#                            mixed with an MLP by its confidence, beside two controls that have no gate.
#                            On six small graphs, and on the paper's six if they can be downloaded.
#   bash run_all.sh dagcn    Which nodes does GCN fail on, and does DaGCN win them back? It finds those
#                            nodes on seven graphs, trains seven baselines and DaGCN, takes away each of
#                            DaGCN's three parts, and varies τ and β.
#   bash run_all.sh attack   Are they robust? Seven models are retrained on the published Metattack graphs.
#                            GCN, Mowst* and DaGCN also meet our own Metattack, two controls, and attacks
#                            that follow their own gradients.
#   bash run_all.sh claims   Is DaGCN's gain more than tuning, or than its entropy loss? A tuned GCN, with
#                            and without that loss. runs/claims.md gives every claim of both papers a verdict.
#   bash run_all.sh beyond   Can both be beaten? Tutor, our combined model, and its ablations, beside GRAND,
#                            GCNII and others. Then Auto, which needs no tuning, beside untuned and tuned GNNs.
#
#   bash run_all.sh extras   Outside the full reproduction: our additions with no clear gain, which are the
#                            cascade of both papers and the gate fitted on held-out nodes.
#   bash run_all.sh NAME     One table or figure, such as mowst-table1, dagcn-accuracy or beyond-auto: only the
#                            runs that it needs, and only its files. --list has the names.
#   bash run_all.sh mine.toml  Your own table: the missing runs, then runs/tables/mine.tex, .csv, .md and a
#                            figure. docs/tables.md has the format.
#
# It prints its plan and the time to expect first. Interrupt it at will: the same command carries on.
#
#   --list            stages, tables, figures and times --only WORD ...   graphs, methods or parts
#   --plan            every command, and run none       --seeds N         at most N seeds a cell
#   --out DIR         instead of runs/                  --tag NAME        label an edited variant
#   --workers N       runs at a time                    --long            also the cells that take hours
#   --device cpu      even if there is a GPU            --slurm [K=V ...] send the runs to a cluster
#   --afresh          train the rows that a table would take from results/
#   --from results    go on from the committed runs: those by today's code count as done
#
# PYTHON=path/to/python uses that environment as it is, instead of making .venv.
# TORCH_BUILD=cpu, cu126, ... or default chooses the build of PyTorch when .venv is made.
# paper/tables/ lists every run. docs/reproducing.md, install.md and cluster.md have the details.

set -euo pipefail
exec </dev/null # nothing prompts
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

fail() {
    echo "error: $*" >&2
    exit 1
}

recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

# Do the releases in requirements.txt have wheels for this Python?
supported() { recent "$1" && "$1" -c 'import sys; sys.exit(sys.version_info >= (3, 15))'; }

# A copy of a requirements file inside .venv says that it was installed to the end.
installed() { [[ ! -e $venv.installing && -x $venv/bin/python ]] && cmp -s "$root/$1" "$venv/$1"; }

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# On Linux, pip's usual PyTorch is the CUDA build, of several GB. Put another into a new .venv first, if it
# is named or there is no GPU. A cluster's login node has none, but its jobs need that build.
choose_torch() {
    local build=${TORCH_BUILD:-} torch
    if [[ -z $build && $(uname) == Linux ]] && ! has_gpu && ! command -v sbatch >/dev/null; then build=cpu; fi
    [[ $build && $build != default ]] || return 0
    torch=$(grep '^torch==' "$root/requirements.txt")
    "${pip[@]}" --no-deps "$torch+$build" >/dev/null 2>&1 && return # pip's own sources have it
    echo "fetching PyTorch's $build build with uv, which knows where PyTorch keeps it" >&2
    "${pip[@]}" --quiet uv==0.13.8 >&2 && "$venv/bin/python" -m uv pip install --python "$venv/bin/python" \
        --torch-backend "$build" --no-deps --no-cache --only-binary :all: "$torch" >&2 && return
    [[ -z ${TORCH_BUILD:-} ]] || fail "PyTorch's $build build cannot be had, for the reason above. Change or unset TORCH_BUILD."
    echo "warning: PyTorch's CPU build cannot be had, so the usual one is installed. It is larger, and works too." >&2
}

install() (
    local base name
    for name in python3 python3.11 python3.12 python3.13 python3.14 python; do
        supported "$name" && base=$name && break
    done
    [[ ${base:-} ]] || fail "PyTorch needs a Python from 3.11 to 3.14. Install one, or set PYTHON to one that has requirements.txt."

    # One installer at a time. The lock lasts while descriptor 9 is open, so not even kill -9 leaves it behind.
    [[ -w $root ]] || fail "cannot write $venv. Copy the project to a folder of your own, or set PYTHON."
    exec 9>>"$venv.lock"
    if ! "$base" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX | fcntl.LOCK_NB)' 2>/dev/null; then
        echo "waiting for another run_all.sh to finish installing" >&2
        "$base" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)' 2>/dev/null || true # some file systems cannot lock
    fi
    installed "$1" && return

    local pip=("$venv/bin/python" -m pip install --only-binary :all: --no-input --disable-pip-version-check)
    local files=(-r "$root/requirements.txt" -r "$root/$1")
    local refused="pip could not install $1, for the reason above. Run this again, or set PYTHON to an environment of your own."
    echo "installing $1 into $venv (once; PyTorch can take some minutes)" >&2
    if [[ -e $venv.installing || ! -x $venv/bin/python ]]; then
        # pip cannot tell a package that it was killed in the middle of from a whole one, so start afresh.
        touch "$venv.installing"
        "$base" -m venv --clear "$venv" >&2 || fail "$base cannot make $venv. On Debian or Ubuntu, install python3-venv."
        choose_torch
    else
        "${pip[@]}" "${files[@]}" --dry-run --quiet >&2 || fail "$refused" # with no network, a sound .venv stays sound
        touch "$venv.installing"
    fi
    "${pip[@]}" "${files[@]}" >&2 || fail "$refused"
    cp "$root/requirements.txt" "$venv/"
    cp "$root/$1" "$venv/"
    rm "$venv.installing"
)

# set_up FILE: afterwards $python has the packages of requirements.txt and of FILE.
set_up() {
    if [[ -z ${PYTHON:-} ]]; then
        installed requirements.txt || install requirements.txt
        installed "$1" || install "$1"
        python=$venv/bin/python
        return
    fi
    recent "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or later. Name one that is, or unset PYTHON."
    python=$("$PYTHON" -c 'import sys; print(sys.executable)')
    local file absent
    for file in requirements.txt "$1"; do
        absent=$(grep -o '^[[:alnum:]][[:alnum:]._-]*' "$root/$file" | "$python" -P -c '
import importlib.metadata, sys
print(*(name for name in sys.stdin.read().split() if not any(importlib.metadata.distributions(name=name))))')
        [[ -z $absent ]] || fail "$PYTHON lacks $absent. Install $file into it, or unset PYTHON."
    done
}

# set_up_gpu DEVICE: afterwards $python is one that has a PyTorch for it, of whatever release, if there is one.
set_up_gpu() {
    local name names=(python3 python) absent
    if installed requirements.txt && installed requirements-dev.txt; then names=("$venv/bin/python" "${names[@]}"); fi
    if [[ ${PYTHON:-} ]]; then names=("$PYTHON"); fi
    for name in "${names[@]}"; do
        recent "$name" || continue
        [[ ${PYTHON:-} ]] || "$name" -P -c 'import sys, torch; torch.ones(1, device=sys.argv[1]).add(1).item()' "$1" 2>/dev/null || continue
        absent=$("$name" -P -c '
from importlib.util import find_spec
needed = "torch numpy scipy filelock greenlet psutil tqdm pytest pytest-xdist".split()
print(*(name for name in needed if not find_spec(name.removeprefix("pytest-"))))')
        [[ -z $absent ]] || fail "$name lacks $absent. Install that into it, or make .venv with bash run_all.sh setup."
        python=$name
        return
    done
    [[ $1 == cpu || ${PYTHON:-} ]] || has_gpu || fail "there is no NVIDIA GPU here. --device cpu runs the same steps small."
    set_up requirements-dev.txt # with PyG
}

for word in "$@"; do
    if [[ $1 != test && ($word == -h || $word == --help) ]]; then
        exec sed -n '2,/^$/s/^# \{0,1\}//p' "$root/run_all.sh"
    fi
done

case ${1:-} in
setup)
    set_up requirements-dev.txt
    ;;
test)
    set_up requirements-dev.txt
    if [[ -d ${GRAPH_MIRROR:-} ]]; then GRAPH_MIRROR=$(CDPATH='' cd -- "$GRAPH_MIRROR" && pwd); fi
    cd "$root"
    exec "$python" -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}"
    ;;
gpu)
    if [[ " $* " =~ \ --device[\ =](cpu|cuda:[0-9]+)\  ]]; then set_up_gpu "${BASH_REMATCH[1]}"; else set_up_gpu cuda; fi
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m benchmarks.gpu "${@:2}"
    ;;
*)
    set_up requirements.txt
    exec "$python" "$root/experiments" "$@" # trains what is missing, then writes the report and its figures
    ;;
esac
