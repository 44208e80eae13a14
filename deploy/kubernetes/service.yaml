# Gives each pod a name, apex-replay-N.apex-replay. Clients dial those, never the Service's own.
apiVersion: v1
kind: Service
metadata:
  name: apex-replay
  labels:
    app.kubernetes.io/name: apex-replay
spec:
  clusterIP: None
  # Otherwise a restoring shard has no name, and clients' DNS caches remember that.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: apex-replay
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8080, targetPort: http}
