# Built by the harness on first use, one stage at a time. The base needs Python 3.11 to 3.13 with venv.
ARG BASE

FROM ${BASE} AS packages
# The host's mirror and certificates, so that the build reaches what the host's pip reaches.
ARG PIP_INDEX_URL
COPY installer.lock requirements.lock certificates.pem /opt/build/
RUN set -eu; \
    if [ -s /opt/build/certificates.pem ]; then \
        export PIP_CERT=/opt/build/certificates.pem SSL_CERT_FILE=/opt/build/certificates.pem; \
    fi; \
    if [ -n "${PIP_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX="$PIP_INDEX_URL"; fi; \
    python3 -m venv /opt/venv; \
    /opt/venv/bin/pip install --quiet --no-cache-dir --disable-pip-version-check \
        --require-hashes -r /opt/build/installer.lock; \
    /opt/venv/bin/uv pip install --python /opt/venv/bin/python --no-cache --compile-bytecode \
        --require-hashes -r /opt/build/requirements.lock

# env.apt and env.pip, where a config has any. The locked packages keep their versions.
FROM packages AS extras
ARG PIP_INDEX_URL
COPY apt.txt pip.txt certificates.pem /opt/build/
RUN set -eu; \
    if [ -s /opt/build/certificates.pem ]; then export SSL_CERT_FILE=/opt/build/certificates.pem; fi; \
    if [ -n "${PIP_INDEX_URL:-}" ]; then export UV_DEFAULT_INDEX="$PIP_INDEX_URL"; fi; \
    if [ -s /opt/build/apt.txt ]; then \
        apt-get update -qq; \
        DEBIAN_FRONTEND=noninteractive xargs -a /opt/build/apt.txt \
            apt-get install -qq --no-install-recommends; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    /opt/venv/bin/uv pip install --python /opt/venv/bin/python --no-cache \
        -c /opt/build/requirements.lock -r /opt/build/pip.txt

# The thin layer: all that a change to the source rebuilds.
FROM extras AS run
COPY harness /opt/app/harness
