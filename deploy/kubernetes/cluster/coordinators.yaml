# Three coordinators on an etcd of your own, instead of ../coordinator.yaml. docs/cluster.md says
# how to make the secrets.
apiVersion: v1
kind: Service
metadata:
  name: allot-coordinator # For operators, and for an agent's first link.
spec:
  selector: {app.kubernetes.io/name: allot-cluster}
  # One that is disconnected from etcd is not ready, but still serves the dashboard and budgets.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 7400, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: allot-cluster # Gives each pod the name that it advertises.
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: allot-cluster}
  # A coordinator is not ready until it has reached itself by that name.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 7400, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: allot-cluster
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: allot-cluster}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: allot-cluster
spec:
  serviceName: allot-cluster
  replicas: 3
  podManagementPolicy: Parallel # Updates still go one pod at a time.
  minReadySeconds: 15 # Lets the shards rebalance before the next pod stops.
  selector:
    matchLabels: {app.kubernetes.io/name: allot-cluster}
  template:
    metadata:
      labels: {app.kubernetes.io/name: allot-cluster}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40 # Up to 20 s for the shard handover, and 3 s for clients.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: allot-cluster}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: allot:0.2.0
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          command:
            - allot-coordinator
            - --listen=0.0.0.0:7400
            - --advertise=http://$(POD).allot-cluster.$(NAMESPACE).svc:7400
            - --admin-token-file=/etc/allot/admin-token
            - --agent-token-file=/etc/allot/agent-token
            # Put your etcd's nodes here.
            - --etcd=https://etcd-0.etcd:2379,https://etcd-1.etcd:2379,https://etcd-2.etcd:2379
            - --etcd-ca-file=/etc/allot-etcd/ca.crt
            - --etcd-cert=/etc/allot-etcd/tls.crt
            - --etcd-key=/etc/allot-etcd/tls.key
          ports:
            - {name: http, containerPort: 7400}
          # A large catalog takes a while to load.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz: a restart does not help a coordinator that has lost etcd.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/allot, readOnly: true}
            - {name: etcd, mountPath: /etc/allot-etcd, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: allot-tokens, defaultMode: 288} # 0440
        - name: etcd
          secret: {secretName: allot-etcd, defaultMode: 288}
