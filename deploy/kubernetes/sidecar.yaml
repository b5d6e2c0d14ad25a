# An application with an agent beside it, on the pod's loopback. Needs Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: example
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: example}
  template:
    metadata:
      labels: {app.kubernetes.io/name: example}
    spec:
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: allot-agent
          restartPolicy: Always # Starts before the application, and stops after it.
          image: allot:0.2.0
          command:
            - allot-agent
            - --coordinator=http://allot-coordinator:7400
            - --token-file=/etc/allot/agent-token
            - --metrics-listen=0.0.0.0:7402
          ports:
            - {name: allot-metrics, containerPort: 7402}
          # Not /readyz, or no new pod could start while the coordinator is unreachable.
          startupProbe:
            httpGet: {path: /healthz, port: allot-metrics}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: allot-metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: allot-data, mountPath: /data}
            - {name: allot-token, mountPath: /etc/allot, readOnly: true}
      containers:
        # Put yours here. It makes its checks at http://127.0.0.1:7401.
        - name: application
          image: allot:0.2.0
          command: [sh, -c, "while sleep 1; do allotctl check api; done"]
          securityContext: *unprivileged
      volumes:
        - name: allot-data
          emptyDir: {}
        - name: allot-token
          secret:
            secretName: allot-tokens
            defaultMode: 288 # 0440
            items:
              - {key: agent-token, path: agent-token}
