apiVersion: apps/v1
kind: Deployment
metadata:
  name: visits
spec:
  replicas: 1
  # Two pods must not count in the same files.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: visits
  template:
    metadata:
      labels:
        app: visits
      # For quotes, Intel's admission webhook mounts the node's aesmd with:
      # annotations:
      #   sgx.intel.com/quote-provider: aesmd
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        runAsGroup: 10000
        fsGroup: 10000
        # The group of the device on your nodes: stat -c %g /dev/sgx_enclave
        supplementalGroups: [109]
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: visits
          image: registry.example/visits:1
          env:
            - name: RATEL_KEY_SERVER
              value: keys.example:4433
            - name: LISTEN
              value: 0.0.0.0:8080
          ports:
            - containerPort: 8080
          readinessProbe:
            tcpSocket:
              port: 8080
          resources:
            limits:
              # Intel's device plugin passes /dev/sgx_enclave in for this.
              sgx.intel.com/enclave: 1
              sgx.intel.com/epc: 512Mi
              memory: 1Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /app/data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: visits
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: visits
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
