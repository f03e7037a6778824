# A JobSet of two roles that train together: a leader and a worker, each a node of 8 ranks.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train-set
spec:
  replicatedJobs:
    - name: leader
      template: &job
        spec:
          completions: 1
          parallelism: 1
          backoffLimit: 0
          template:
            metadata:
              labels:
                hang-exporter/scrape: "true"
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: registry.example.com/your-training-image
                  command: [hang-exporter, run, --]
                  args:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=8
                    - --node-rank=$(NODE_RANK)
                    - --master-addr=$(JOB_NAME)-leader-0-0.$(JOB_NAME)
                    - --master-port=29500
                    - train.py
                  env:
                    - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
                    - name: NODE_NAME
                      valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                    - name: POD_NAMESPACE
                      valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                    - name: JOB_NAME # the set's name, since each role is a Job of its own
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                    - name: NODE_RANK # one pod a Job, so raise `replicas` for more workers
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/job-global-index']
                  ports:
                    - {name: hang-metrics, containerPort: 9464}
                  securityContext:
                    capabilities: {add: [SYS_PTRACE]}
                  resources:
                    limits: {nvidia.com/gpu: "8"}
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - name: shm
                  emptyDir: {medium: Memory}
    - name: worker
      replicas: 1
      template: *job
