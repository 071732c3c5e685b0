ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# A base that has these builds without a network. sshmr itself needs only sshd and Python;
# procps and iproute2 let tests look at processes and shape the network.
RUN if ! (command -v sshd && command -v scp && command -v python3 && command -v ps); then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            openssh-server python3 procps iproute2 \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && rm -f /etc/ssh/ssh_host_* \
    && useradd --create-home --shell /bin/bash --password '*' worker \
    && install -d -o worker -g worker /data

COPY sshd_config /etc/ssh/sshd_config
COPY start-sshd /usr/local/bin/start-sshd
EXPOSE 22
CMD ["sh", "/usr/local/bin/start-sshd"]
