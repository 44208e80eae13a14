apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: apex-replay
  labels:
    app.kubernetes.io/name: apex-replay
spec:
  replicas: 3  # one for each of the peers below; see docs/cluster.md before changing it
  serviceName: apex-replay
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: apex-replay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: apex-replay
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: apex-replay
      containers:
        - name: shard
          image: apex-replay
          args:
            - serve
            - --config=/etc/apex-replay/config/replay.toml
            - --reload
            - --token-file=/etc/apex-replay/secret/token
            - --data-dir=/data
            - --http-port=8080
            - --shard-index=$(POD_INDEX)
            - --peers
            - >-
              apex-replay-0.apex-replay.$(POD_NAMESPACE).svc,
              apex-replay-1.apex-replay.$(POD_NAMESPACE).svc,
              apex-replay-2.apex-replay.$(POD_NAMESPACE).svc
          env:
            - name: POD_INDEX  # the number that ends the pod's name
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          # A shard keeps its tables within the memory limit.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          # The port is closed while a shard restores its data. This allows 10 minutes.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 5
          # Lenient, since a busy shard answers late and a restart costs a restore.
          livenessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 10
            periodSeconds: 20
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/apex-replay/config, readOnly: true}
            - {name: secret, mountPath: /etc/apex-replay/secret, readOnly: true}
      volumes:
        - name: tmp  # for commands run with `kubectl exec`, and the files of export and import
          emptyDir: {}
        - name: config
          configMap: {name: apex-replay}
        - name: secret
          secret: {secretName: apex-replay}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
