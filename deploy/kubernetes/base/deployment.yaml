apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  minReadySeconds: 30 # for clients to find a new replica before an old one goes
  template:
    spec:
      terminationGracePeriodSeconds: 40 # more than the pause before SIGTERM and the drain together
      automountServiceAccountToken: false
      enableServiceLinks: false # which would set LOSSD_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: lossd
      containers:
        - name: lossd
          image: lossd
          env:
            - name: LOSSD_TLS_CERT
              value: /etc/lossd/tls/tls.crt
            - name: LOSSD_TLS_KEY
              value: /etc/lossd/tls/tls.key
            - name: LOSSD_TOKEN_FILE
              value: /etc/lossd/token/token
            - name: LOSSD_DRAIN_SECONDS
              value: "25"
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9464
          # The server takes its threads from the CPU limit, and lets calls hold half of the memory limit.
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
          # Kubernetes' gRPC probes do not speak TLS, so these ask on the metrics port.
          startupProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep:
                seconds: 5 # for DNS to drop the pod
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole folders, because a file that is mounted by subPath does not follow its Secret.
          volumeMounts:
            - { name: tls, mountPath: /etc/lossd/tls, readOnly: true }
            - { name: token, mountPath: /etc/lossd/token, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tls
          secret: { secretName: lossd-tls, defaultMode: 0440 }
        - name: token
          secret: { secretName: lossd-token, defaultMode: 0440 }
        - name: tmp
          emptyDir: { sizeLimit: 1Gi }
