# One pod with a container for each of 2 ranks, and no launcher. Each container has its own
# watcher, and the pod has one network, so each gets its own port.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-ranks
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        hang-exporter/scrape: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: rank-0
          image: registry.example.com/your-training-image
          command: [hang-exporter, run, --]
          args: [python, train.py]
          env:
            - {name: RANK, value: "0"}
            - {name: LOCAL_RANK, value: "0"}
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: 127.0.0.1}
            - {name: MASTER_PORT, value: "29500"}
            - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
            - {name: OTEL_EXPORTER_PROMETHEUS_PORT, value: "9464"}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
          ports:
            - {name: hang-metrics-0, containerPort: 9464}
          securityContext:
            capabilities: {add: [SYS_PTRACE]}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
        - name: rank-1
          image: registry.example.com/your-training-image
          command: [hang-exporter, run, --]
          args: [python, train.py]
          env:
            - {name: RANK, value: "1"}
            - {name: LOCAL_RANK, value: "0"}
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: 127.0.0.1}
            - {name: MASTER_PORT, value: "29500"}
            - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
            - {name: OTEL_EXPORTER_PROMETHEUS_PORT, value: "9465"}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
          ports:
            - {name: hang-metrics-1, containerPort: 9465}
          securityContext:
            capabilities: {add: [SYS_PTRACE]}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
