# One member with no lasting disk is enough: serving goes on while it is away, and the stages register again.
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector: {app: baton-etcd}
  ports:
    - {name: client, port: 2379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etcd
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: baton-etcd}
  template:
    metadata:
      labels: {app: baton-etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          env:
            - {name: ETCD_DATA_DIR, value: /data/etcd}
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "http://0.0.0.0:2379"}
            - {name: ETCD_ADVERTISE_CLIENT_URLS, value: "http://etcd:2379"}
            - {name: ETCD_AUTO_COMPACTION_RETENTION, value: 1h}
          ports:
            - {name: client, containerPort: 2379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          readinessProbe:
            httpGet: {path: /health, port: client}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
# This etcd asks for no password, so only Baton's pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector:
    matchLabels: {app: baton-etcd}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [baton-stage, baton-coordinator]}
