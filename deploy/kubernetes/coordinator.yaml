# One coordinator, with its store on a volume. docs/install.md says how to make the secret.
apiVersion: v1
kind: Service
metadata:
  name: allot-coordinator
spec:
  selector: {app.kubernetes.io/name: allot-coordinator}
  # After a crash it is ready only once its agents have reported, so they must reach it while it is unready.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 7400, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: allot-coordinator
spec:
  serviceName: allot-coordinator
  replicas: 1 # A second would lease every budget twice. cluster/ has several, on etcd.
  selector:
    matchLabels: {app.kubernetes.io/name: allot-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: allot-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: allot:0.2.0
          command:
            - allot-coordinator
            - --listen=0.0.0.0:7400
            - --admin-token-file=/etc/allot/admin-token
            - --agent-token-file=/etc/allot/agent-token
          ports:
            - {name: http, containerPort: 7400}
          # A large store takes a while to load.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tokens, mountPath: /etc/allot, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: allot-tokens, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
