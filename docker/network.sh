# Sourced by each build step: the host's mirror and certificates, so that it reaches what the host's pip does.
if [ -s /opt/build/certificates.pem ]; then
    export PIP_CERT=/opt/build/certificates.pem SSL_CERT_FILE=/opt/build/certificates.pem
fi
if [ -n "${PIP_INDEX_URL:-}" ]; then
    export UV_DEFAULT_INDEX="$PIP_INDEX_URL"
fi
export UV_PYTHON=/opt/venv/bin/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
