# Sourced by the other scripts: creates virtual environments in the checkout with uv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# run_uv ARGUMENT...: runs uv in the checkout. Without uv on PATH, any python3 installs it into .venv-uv first.
run_uv() {
    local uv
    uv=$(command -v uv) || uv=$root/.venv-uv/bin/uv
    if [ ! -x "$uv" ]; then
        # Outside the checkout, where pyenv would demand the release in .python-version.
        (cd / && "${PYTHON:-python3}" -m venv "$root/.venv-uv")
        "$root/.venv-uv/bin/python" -m pip install --quiet uv
    fi
    (cd "$root" && "$uv" --quiet "$@")
}

# activate_environment DIRECTORY REQUIREMENT: activates the environment, and rebuilds it first if the requirements changed.
# uv finds or downloads the release in .python-version, unless PYTHON names an interpreter.
activate_environment() {
    local directory=$root/$1 checksum
    checksum=$(cd "$root" && cat .python-version setup.cfg scripts/constraints.txt | cksum)
    if [ "$(cat "$directory/installed" 2>/dev/null)" != "$checksum" ]; then
        echo "Installing into $directory; this takes a few minutes, once." >&2
        run_uv venv --clear --no-project --python "${PYTHON:-$(cat "$root/.python-version")}" "$directory"
        run_uv pip install --python "$directory" --compile-bytecode --constraint scripts/constraints.txt --editable "$2"
        echo "$checksum" >"$directory/installed"
    fi
    source "$directory/bin/activate"
}
