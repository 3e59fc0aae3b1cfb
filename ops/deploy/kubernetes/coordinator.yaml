apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app: baton-coordinator}
  ports:
    - {name: http, port: 8000}
---
# For Prometheus and operators, who need the coordinator most when it is not ready.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  publishNotReadyAddresses: true
  selector: {app: baton-coordinator}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 1
  # A new coordinator can't be ready until the old one has let go of the stages, so a rolling update would never end.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: baton-coordinator}
  template:
    metadata:
      labels: {app: baton-coordinator}
    spec:
      # Baton has no use for the variables that describe other services.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than --drain-timeout.
      terminationGracePeriodSeconds: 310
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: baton
          args: [serve]
          env:
            - {name: BATON_MODEL, value: HuggingFaceTB/SmolLM2-1.7B-Instruct}
            - {name: BATON_MIN_STAGES, value: "2"}
            - {name: BATON_API_KEY_FILE, value: /run/secrets/baton/api-key}
            - {name: BATON_ADMIN_KEY_FILE, value: /run/secrets/baton/admin-key}
            - {name: BATON_ETCD, value: "http://etcd:2379"}
            - {name: BATON_CLUSTER_KEY_FILE, value: /run/secrets/baton/cluster-key}
            - {name: BATON_LOG_FORMAT, value: json}
            # NVIDIA's base image asks for all of a node's GPUs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: baton, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          # Requests wait through a failover, so the service keeps sending them for as long as --recovery-timeout.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 12
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: secrets, mountPath: /run/secrets/baton, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: secrets, secret: {secretName: baton}}
