# Built by the harness on first use, one stage at a time. The base needs Python 3.11 to 3.13 with venv.
# No other ARG may be added: its value would stay in the image's history. See network.sh.
ARG BASE

# torch.txt is empty, or names a CPU-only torch that requirements.lock then leaves out.
FROM ${BASE} AS packages
COPY installer.lock requirements.lock torch.txt network.sh certificates.pem /opt/build/
RUN set -eu; \
    . /opt/build/network.sh; \
    python3 -m venv /opt/venv; \
    /opt/venv/bin/pip install --quiet --no-cache-dir --disable-pip-version-check \
        --require-hashes -r /opt/build/installer.lock; \
    xargs -r -d '\n' -a /opt/build/torch.txt /opt/venv/bin/uv pip install --no-deps "${TORCH_SOURCE:-}"; \
    /opt/venv/bin/uv pip install --no-deps --require-hashes -r /opt/build/requirements.lock

# env.apt and env.pip, and again for env.requirements. The locked packages keep their versions.
FROM packages AS extras
COPY apt.txt pip.txt certificates.pem /opt/build/
COPY local /opt/build/local
# As with pip, a line's index wins over the host's, and each index is searched for a version that fits.
# A script that keeps its own versions brings script_packages.py, which gives it an environment apart.
# A package that has no wheel is tried again with the usual build tools.
# direct_url.json notes where a package came from, with any token in that address.
RUN set -eu; \
    . /opt/build/network.sh; \
    if grep -q '^--index-url' /opt/build/pip.txt; then unset UV_DEFAULT_INDEX; fi; \
    export UV_INDEX_STRATEGY=unsafe-first-match; \
    debian() { \
        apt-get update -qq; \
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null; \
        rm -rf /var/lib/apt/lists/*; \
    }; \
    packages() { \
        if [ -f /opt/build/local/script_packages.py ]; then \
            /opt/venv/bin/python -P /opt/build/local/script_packages.py @/opt/build/local/arguments.txt; \
        else \
            UV_COMPILE_BYTECODE=0 /opt/venv/bin/uv pip install -c /opt/build/requirements.lock -r /opt/build/pip.txt; \
        fi; \
    }; \
    if [ -s /opt/build/apt.txt ]; then debian $(cat /opt/build/apt.txt); fi; \
    if ! packages 2>/opt/build/said; then \
        grep -Eqi 'failed to build|git executable' /opt/build/said || { cat /opt/build/said; exit 1; }; \
        echo "A package must be built from its source. Adding build tools."; \
        debian build-essential cmake git python3-dev swig; \
        packages; \
    fi; \
    find /opt/venv/lib/*/site-packages -maxdepth 2 -name direct_url.json -delete; \
    rm -rf /opt/build/said /opt/build/local

# The thin layer: all that a change to the source rebuilds.
FROM extras AS run
COPY harness /opt/app/harness
# A container cannot write bytecode. The imports add that of Python's own modules, which some bases lack.
RUN cd /opt/app && /opt/venv/bin/python -m compileall -q harness \
    && /opt/venv/bin/python -c "import harness.worker.keeper.main" \
    && /opt/venv/bin/python -m harness.worker.bytecode
RUN cd /opt/app && /opt/venv/bin/python -m harness.kernels.library
