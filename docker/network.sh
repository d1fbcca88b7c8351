# Sourced by each build step: the host's mirror and certificates, so that it reaches what the host's pip does.
# Docker and Podman keep only the proxies' arguments out of an image's history. So all variables, which may
# hold tokens, come in that of a proxy that nothing uses, as "harness NAME=BASE64 ...".
case "${ftp_proxy:-}" in harness*)
    pairs=${ftp_proxy#harness}
    unset ftp_proxy
    for pair in $pairs; do
        export "${pair%%=*}=$(printf %s "${pair#*=}" | base64 -d)"
    done
esac
if [ -s /opt/build/certificates.pem ]; then
    export PIP_CERT=/opt/build/certificates.pem SSL_CERT_FILE=/opt/build/certificates.pem
fi
if [ -n "${PIP_INDEX_URL:-}" ]; then
    export UV_DEFAULT_INDEX="$PIP_INDEX_URL"
fi
export UV_PYTHON=/opt/venv/bin/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
