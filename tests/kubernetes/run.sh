#!/usr/bin/env bash
# Validates deploy/kubernetes with a server-side dry run on a real kube-apiserver, on loopback.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

version=1.34.3
tools=$PWD/build/tools/kubernetes-$version

fail() { echo "FAILED: $*" >&2 && exit 1; }

install_tools() {
  deploy/setup.sh --programs-only --no-build --with etcd-server --with iproute2 --with openssl
  [[ -x $tools/bin/kube-apiserver && -x $tools/bin/kubectl ]] && return
  command -v micromamba >/dev/null || fail "micromamba is not on PATH; see https://mamba.readthedocs.io"
  # The programs need only glibc, and the dependencies are a node's runtime.
  micromamba create --yes --no-rc --no-deps --root-prefix "$scratch/micromamba" \
    --prefix "$tools" --override-channels --channel conda-forge kubernetes-{server,client}=$version \
    >/dev/null
}

clean_up() {
  local status=$? pids
  mapfile -t pids < <(jobs -p)
  if ((${#pids[@]} > 0)); then
    { kill -KILL "${pids[@]}"; wait; } 2>/dev/null || true
    ((status == 0)) || tail -n 15 "$scratch"/*.log >&2
  fi
  rm -rf "$scratch"
}

# Prints the first of three consecutive unused ports, below the ephemeral range.
find_free_ports() {
  local port
  while port=$((10000 + RANDOM % 10000)); do
    [[ -n $(ss -Htan "sport >= :$port and sport <= :$((port + 2))") ]] || break
  done
  echo "$port"
}

start_servers() {
  local etcd_url=http://127.0.0.1:$((port + 1))
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=allot-test \
    -addext subjectAltName=IP:127.0.0.1 -out "$scratch/cert.pem" -keyout "$scratch/key.pem" 2>/dev/null
  echo "$token,admin,admin,system:masters" >"$scratch/tokens.csv"
  etcd --data-dir "$scratch/etcd" --listen-client-urls $etcd_url --advertise-client-urls $etcd_url \
    --listen-peer-urls "http://127.0.0.1:$((port + 2))" &>"$scratch/etcd.log" &
  "$tools/bin/kube-apiserver" --etcd-servers $etcd_url --bind-address 127.0.0.1 --secure-port "$port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
    --tls-cert-file "$scratch/cert.pem" --tls-private-key-file "$scratch/key.pem" \
    --token-auth-file "$scratch/tokens.csv" --authorization-mode RBAC \
    --service-account-issuer allot-test --service-account-key-file "$scratch/cert.pem" \
    --service-account-signing-key-file "$scratch/key.pem" \
    --service-cluster-ip-range 10.0.0.0/24 &>"$scratch/kube-apiserver.log" &
}

run_kubectl() {
  "$tools/bin/kubectl" --kubeconfig /dev/null --cache-dir "$scratch/cache" --request-timeout 30s \
    --server "https://127.0.0.1:$port" --certificate-authority "$scratch/cert.pem" --token "$token" "$@"
}

wait_until_ready() {
  local deadline=$((SECONDS + 120))
  until run_kubectl get --raw /readyz &>/dev/null; do
    (($(jobs -pr | wc -l) == 2)) || fail "etcd or kube-apiserver exited"
    ((SECONDS < deadline)) || fail "kube-apiserver was not ready after 120 s"
    sleep 1
  done
}

validate_manifest() {
  run_kubectl apply --namespace allot --dry-run=server --validate=strict --warnings-as-errors \
    --filename "$1"
}

# expect_rejection SED_SCRIPT ERROR_TEXT: coordinator.yaml must be rejected after that edit.
expect_rejection() {
  local output
  sed "$1" deploy/kubernetes/coordinator.yaml >"$scratch/invalid.yaml"
  if output=$(validate_manifest "$scratch/invalid.yaml" 2>&1); then fail "accepted after: $1"; fi
  [[ $output == *"$2"* ]] || fail "expected an error with '$2' after '$1', but got: $output"
  echo "rejected, as expected: $2"
}

scratch=$(mktemp -d)
trap clean_up EXIT
install_tools
port=$(find_free_ports)
token=$(openssl rand -hex 16)
start_servers
wait_until_ready

# A pod template that breaks the strictest Pod Security Standard gets a warning, and so fails.
run_kubectl create namespace allot
run_kubectl label namespace allot pod-security.kubernetes.io/warn=restricted

mapfile -t manifests < <(find deploy/kubernetes -name '*.yaml' | sort)
((${#manifests[@]} > 0)) || fail "deploy/kubernetes has no manifests"
for manifest in "${manifests[@]}"; do
  echo "$manifest:"
  validate_manifest "$manifest" || fail "$manifest is invalid"
done

expect_rejection 's/readinessProbe:/readynessProbe:/' 'unknown field'
expect_rejection 's/containerPort: 7400/containerPort: 74000/' 'must be between 1 and 65535'
expect_rejection 's/allowPrivilegeEscalation: false/allowPrivilegeEscalation: true/' 'PodSecurity'
echo "kube-apiserver $version accepts all ${#manifests[@]} manifests"
