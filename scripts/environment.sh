# Sourced by the scripts beside it, from the root of the checkout. $PYTHON picks the interpreter.

die() {
    echo "$0: $*" >&2
    exit 1
}

# prepare_environment FOLDER PIP_ARGUMENTS...
# Makes a virtual environment and installs into it, unless that was done since pyproject.toml
# and the C sources last changed.
prepare_environment() {
    local folder=$1 python=${PYTHON:-python3} wanted
    shift
    wanted="$PWD $* $(cat pyproject.toml collectives/engines/shm/*.[ch] src/dlaunch/state/*.c | cksum)"
    if ! "$folder/bin/python" -c 'import pip' 2>/dev/null; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
            die "$python is not Python 3.10 or newer; name one that is, as in PYTHON=python3.12 $0"
        echo "Making $folder" >&2
        rm -f "$folder/installed"
        "$python" -m venv "$folder" ||
            die "cannot make $folder; on Debian and Ubuntu, install the package python3-venv"
    fi
    if ! grep -qsxF -- "$wanted" "$folder/installed"; then
        echo "Installing into $folder: $*" >&2
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2 ||
            die "pip could not install $*; its reason is above"
        echo "$wanted" >>"$folder/installed"
    fi
}
