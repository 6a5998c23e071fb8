apiVersion: apps/v1
kind: Deployment
metadata:
  name: jetstream-ingest
spec:
  replicas: 2 # one leads and one stands by; more add no throughput
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 10
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      serviceAccountName: jetstream-ingest
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30 # the daemon ends itself after 27
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: jetstream-ingest}
      containers:
        - name: daemon
          image: jetstream-ingest
          env:
            # Variables, so that commands run with `kubectl exec` see the same settings.
            - {name: JETSTREAM_INGEST_CONFIG, value: /etc/jetstream-ingest/config.toml}
            - {name: JETSTREAM_INGEST_CLICKHOUSE_PASSWORD_FILE, value: /run/secrets/jetstream-ingest/clickhouse-password}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # From `steady` and `memory` in docs/performance.md, with room to spare. No CPU limit: it would slow a catch-up.
          resources:
            requests: {cpu: 150m, memory: 256Mi, ephemeral-storage: 512Mi}
            limits: {memory: 512Mi, ephemeral-storage: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/jetstream-ingest, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/jetstream-ingest, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: jetstream-ingest}
        - name: secrets
          secret: {secretName: jetstream-ingest, defaultMode: 0440}
        # One chunk filling, one uploading and one downloaded, each up to about 100 MB.
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
